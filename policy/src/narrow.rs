//! Authority only narrows: a fork's grant allows no more than its parent's, nor a cut one than its bound.

use crate::{Effect, Grant, HostPattern, Invalid, PathPattern, Rule};

impl Grant {
    /// `child`, bound by this grant's denials, limits and expiry. Each of its entries must fit inside one of
    /// this grant's. Both must have been issued.
    pub fn narrow_to(&self, mut child: Grant) -> Result<Grant, Invalid> {
        if child.expires_at().zip(self.expires_at()).is_some_and(|(child, parent)| child > parent) {
            return Err(Invalid("it expires after the parent's grant".into()));
        }
        child.expires = child.expires.or(self.expires);
        for rule in &mut child.allow {
            let covering = self
                .allow
                .iter()
                .filter(|parent| parent.covers(rule))
                .min_by_key(|parent| (parent.except.len(), parent.needs_public()));
            let parent = covering.ok_or_else(|| {
                Invalid(format!("no entry of the parent's grant covers the one for {}", rule.host))
            })?;
            rule.public_only |= parent.needs_public() && rule.host != HostPattern::Public;
            rule.effect = rule.effect.or(parent.effect);
            rule.add_exceptions(parent);
            let weakens = |parent: &Rule| parent.overlaps(rule) && parent.effect != rule.effect;
            if rule.effect != Some(Effect::Irreversible) && self.allow.iter().any(weakens) {
                return Err(Invalid(format!(
                    "the entry for {} must have the parent's effect, or irreversible",
                    rule.host
                )));
            }
        }
        for rule in &child.headers {
            // Without a narrower rule of the parent's, this one would reach that one's hosts.
            let mut narrower = self.headers.iter().filter(|other| rule.host.covers(&other.host));
            if !self.headers.contains(rule) || !narrower.all(|other| child.headers.contains(other)) {
                return Err(Invalid(format!("its header rules for {} are not the parent's", rule.host)));
            }
        }
        if child.limits.within(self.limits) != child.limits.or(self.limits) {
            return Err(Invalid("it has a higher limit than the parent's grant".into()));
        }
        child.limits = child.limits.or(self.limits);
        child.deny.retain(|rule| !self.deny.contains(rule));
        child.deny.extend(self.deny.iter().cloned());
        Ok(child)
    }

    /// This grant, cut down to the hosts and ports of `asked`, and with the header rules of both. It fails if
    /// a host that is asked for by name or address would be left with nothing.
    pub fn cut_to(&self, asked: Grant) -> Result<Grant, Invalid> {
        let mut cut = Grant { allow: Vec::new(), ..self.clone() };
        for wanted in &asked.allow {
            let shared: Vec<_> = self.allow.iter().filter_map(|own| own.cut_to(wanted)).collect();
            if shared.is_empty() && wanted.host != HostPattern::Public {
                return Err(Invalid(format!("it does not allow {}", wanted.host)));
            }
            cut.allow.extend(shared);
        }
        // The more specific rule would take the place of this grant's own.
        if let Some(rule) =
            asked.headers.iter().find(|it| self.headers.iter().any(|own| own.host.covers(&it.host)))
        {
            return Err(Invalid(format!("it has a header rule of its own for {}", rule.host)));
        }
        cut.deny.extend(asked.deny);
        cut.headers.extend(asked.headers);
        Ok(cut)
    }

    /// Whether `next` could allow something that this grant does not.
    pub fn is_widened_by(&self, next: &Grant) -> bool {
        !self.narrow_to(next.clone()).is_ok_and(|bound| {
            (bound.expires, bound.limits, &bound.allow) == (next.expires, next.limits, &next.allow)
                && self.deny.iter().all(|rule| next.deny.contains(rule))
        }) && !next.allow.is_empty()
    }
}

impl Rule {
    fn add_exceptions(&mut self, other: &Rule) {
        let missing: Vec<_> = other.except.iter().filter(|it| !self.except.contains(it)).cloned().collect();
        self.except.extend(missing);
    }

    fn cut_to(&self, wanted: &Rule) -> Option<Rule> {
        let host = if self.host.covers(&wanted.host) { &wanted.host } else { &self.host };
        let (listed, other) = if self.all_ports { (wanted, self) } else { (self, wanted) };
        let mut rule = Rule {
            host: host.clone(),
            ports: listed
                .allowed_ports()
                .iter()
                .filter(|port| other.allows_port(port.get()))
                .copied()
                .collect(),
            all_ports: self.all_ports && wanted.all_ports,
            public_only: self.needs_public() && *host != HostPattern::Public,
            ..self.clone()
        };
        rule.add_exceptions(wanted);
        Some(rule)
            .filter(|rule| self.host.overlaps(&wanted.host) && (rule.all_ports || !rule.ports.is_empty()))
    }

    fn covers(&self, other: &Rule) -> bool {
        fn within<T>(outer: &[T], inner: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
            outer.is_empty()
                || (!inner.is_empty()
                    && inner.iter().all(|inner| outer.iter().any(|outer| covers(outer, inner))))
        }
        self.host.covers(&other.host)
            && within(self.allowed_ports(), other.allowed_ports(), PartialEq::eq)
            && within(&self.methods, &other.methods, PartialEq::eq)
            && within(&self.paths, &other.paths, PathPattern::covers)
            && (other.secret.is_none() || other.secret == self.secret)
    }
}
