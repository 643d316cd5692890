//! Authority only narrows: the check that a fork's grant allows no more than its parent's.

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
                .min_by_key(|parent| parent.needs_public());
            let parent = covering.ok_or_else(|| {
                Invalid(format!("no entry of the parent's grant covers the one for {}", rule.host))
            })?;
            rule.public_only |= parent.needs_public() && rule.host != HostPattern::Public;
            rule.effect = rule.effect.or(parent.effect);
            let weakens = |parent: &Rule| parent.overlaps(rule) && parent.effect != rule.effect;
            if rule.effect != Some(Effect::Irreversible) && self.allow.iter().any(weakens) {
                return Err(Invalid(format!(
                    "the entry for {} must have the parent's effect, or irreversible",
                    rule.host
                )));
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

    /// Whether `next` could allow something that this grant does not.
    pub fn is_widened_by(&self, next: &Grant) -> bool {
        !self.narrow_to(next.clone()).is_ok_and(|bound| {
            (bound.expires, bound.limits, &bound.allow) == (next.expires, next.limits, &next.allow)
                && self.deny.iter().all(|rule| next.deny.contains(rule))
        }) && !next.allow.is_empty()
    }
}

impl Rule {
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
