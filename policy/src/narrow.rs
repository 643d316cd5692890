//! Authority only narrows: a fork's grant allows no more than its parent's, nor a cut one than its bound.

use crate::{Effect, Expiry, Grant, HostPattern, Invalid, PathPattern, Rule, ToolRule, is_unset, unite};

impl Grant {
    /// `child`, bound by this grant's denials, demands, limits, budget and expiry. Each of its entries must fit
    /// inside one of this grant's. Both must have been issued.
    pub fn narrow_to(&self, mut child: Grant) -> Result<Grant, Invalid> {
        if child.expires_at().zip(self.expires_at()).is_some_and(|(child, parent)| child > parent) {
            return Err(Invalid("it expires after the parent's grant".into()));
        }
        if child.limits.within(self.limits) != child.limits.or(self.limits) {
            return Err(Invalid("it has a higher limit than the parent's grant".into()));
        }
        if child.budget.within(self.budget) != child.budget.or(self.budget) {
            return Err(Invalid("it has a larger budget than the parent's grant".into()));
        }
        self.check_headers_of(&child)?;
        child.allow =
            child.allow.iter().map(|rule| self.fit(rule, &child.allow)).collect::<Result<_, _>>()?;
        child.allow_tools =
            child.allow_tools.iter().map(|rule| self.fit_tool(rule)).collect::<Result<_, _>>()?;
        Ok(self.bind(child))
    }

    /// As [`Grant::narrow_to`], for a grant that will be stored. What it takes on can make it too large for that.
    pub fn delegate(&self, child: Grant) -> Result<Grant, Invalid> {
        let child = self.narrow_to(child)?;
        child.check_size().map(|()| child)
    }

    /// What both this grant and `bound` allow, or less where their entries only partly overlap.
    pub fn within(&self, bound: &Grant) -> Grant {
        let mut cut = bound.bind(self.clone());
        if let Some(whole) = bound.narrow_to(cut.clone()).ok().filter(|it| !self.is_widened_by(it)) {
            return self.bind(whole);
        }
        // The second fit can add what the first must see.
        let fit = |rule: &Rule| self.fit(&bound.fit(&self.fit(rule, &[]).ok()?, &[]).ok()?, &[]).ok();
        let fit = |rule: &Rule| {
            fit(rule).or_else(|| fit(&Rule { effect: Some(Effect::Irreversible), ..rule.clone() }))
        };
        let fit_tool = |rule: &ToolRule| bound.fit_tool(&self.fit_tool(rule).ok()?).ok();
        (cut.allow, cut.allow_tools) = Default::default();
        unite(&mut cut.allow, &Vec::from_iter(self.allow.iter().chain(&bound.allow).filter_map(fit)));
        unite(
            &mut cut.allow_tools,
            &Vec::from_iter(self.allow_tools.iter().chain(&bound.allow_tools).filter_map(fit_tool)),
        );
        if bound.check_headers_of(&cut).is_err() {
            cut.headers.clear();
        }
        self.bind(bound.bind(cut))
    }

    /// It ends by then.
    pub fn ending_by(mut self, end: Option<std::time::SystemTime>) -> Grant {
        self.expires = self.expires_at().into_iter().chain(end).min().map(Expiry::at);
        self
    }

    /// `rule`, held to the entry that covers it. Those of this grant's entries that are among `siblings` act for themselves.
    fn fit(&self, rule: &Rule, siblings: &[Rule]) -> Result<Rule, Invalid> {
        let near = Vec::from_iter(self.allow.iter().filter(|parent| parent.host.overlaps(&rule.host)));
        let covering = near.iter().copied().filter(|parent| parent.covers(rule));
        let covering =
            covering.min_by_key(|parent| (*parent != rule, parent.except.len(), parent.needs_public()));
        let parent = covering.ok_or_else(|| {
            Invalid(format!("no entry of the parent's grant covers the one for {}", rule.host))
        })?;
        let mut rule = rule.clone();
        rule.public_only |= parent.needs_public() && rule.host != HostPattern::Public;
        rule.effect = rule.effect.or(parent.effect);
        rule.demands.meter |= parent.demands.meter;
        unite(&mut rule.except, &parent.except);
        let class = |it: &Rule| (it.effect, it.effect.is_none() && it.demands.meter);
        let weakens =
            |other: &Rule| other.overlaps(&rule) && class(other) != class(&rule) && !siblings.contains(other);
        if rule.effect != Some(Effect::Irreversible) && near.into_iter().any(weakens) {
            return Err(Invalid(format!(
                "the entry for {} must have the parent's effect, or irreversible",
                rule.host
            )));
        }
        Ok(rule)
    }

    fn fit_tool(&self, rule: &ToolRule) -> Result<ToolRule, Invalid> {
        let fitted =
            self.allow_tools.iter().filter_map(|parent| parent.fit(rule)).min_by_key(|it| it != rule);
        fitted.ok_or_else(|| {
            Invalid(format!("no entry of the parent's grant covers the one for the tool {}", rule.tool))
        })
    }

    fn check_headers_of(&self, child: &Grant) -> Result<(), Invalid> {
        for rule in &child.headers {
            // Without a narrower rule of the parent's, this one would reach that one's hosts.
            let mut narrower = self.headers.iter().filter(|other| rule.host.covers(&other.host));
            if !self.headers.contains(rule) || !narrower.all(|other| child.headers.contains(other)) {
                return Err(Invalid(format!("its header rules for {} are not the parent's", rule.host)));
            }
        }
        Ok(())
    }

    /// `child`, with all that restrains this grant.
    fn bind(&self, mut child: Grant) -> Grant {
        (child.limits, child.budget) = (child.limits.within(self.limits), child.budget.within(self.budget));
        child.approval_timeout = child.approval_timeout.or(self.approval_timeout);
        child.goal = child.goal.or_else(|| self.goal.clone());
        unite(&mut child.deny, &self.deny);
        unite(&mut child.deny_tools, &self.deny_tools);
        unite(&mut child.history, &self.history);
        for rule in self.allow.iter().filter(|rule| !child.allow.contains(rule)).chain(&self.require) {
            if child.allow.iter().any(|own| own.could_escape(rule)) {
                let mut kept = rule.as_requirement();
                if !is_unset(&kept.demands) {
                    // Left out, they would be read back as every port.
                    kept.ports = rule.allowed_ports().into();
                }
                unite(&mut child.require, [&kept]);
            }
        }
        // Whoever delegates could spell out a secret in a name that this grant would not look up.
        if self.history.iter().any(|rule| rule.reads) {
            let is_new = |rule: &&Rule| matches!(&rule.host, HostPattern::Name(name) if !self.fixes(name));
            for rule in child.allow.iter().filter(is_new) {
                unite(&mut child.require, [&Rule::bare(rule.host.clone())]);
            }
        }
        for rule in self
            .allow_tools
            .iter()
            .chain(&self.require_tools)
            .filter(|rule| !child.allow_tools.contains(rule))
        {
            if child.allow_tools.iter().any(|own| own.could_escape(rule)) {
                unite(&mut child.require_tools, [rule]);
            }
        }
        child.ending_by(self.expires_at())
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
        Ok(self.bind(cut))
    }

    /// Whether `next` could allow something that this grant does not, or on easier terms.
    pub fn is_widened_by(&self, next: &Grant) -> bool {
        let substance = |mut grant: Grant| {
            // Or to drop an entry, or to put a name in place of a wildcard, could count as widening.
            grant.require.retain(|rule| !is_unset(&rule.demands));
            Grant { goal: None, approval_timeout: None, ..grant }
        };
        !next.allows_nothing()
            && !self.narrow_to(next.clone()).is_ok_and(|bound| substance(bound) == substance(next.clone()))
    }
}

impl Rule {
    /// Whether it could allow a request that `other` has demands on, or would have refused as ambiguous.
    fn could_escape(&self, other: &Rule) -> bool {
        // To a demand, an address can go by any name, and a name can be at any address.
        let has_range = [self, other].iter().any(|it| matches!(it.host, HostPattern::Network(_)));
        if !self.host.overlaps(&other.host) && (!has_range || is_unset(&other.demands)) {
            return false;
        }
        let shares_port =
            self.all_ports || self.allowed_ports().iter().any(|port| other.allows_port(port.get()));
        let reads_less = (self.paths.is_empty() && !other.paths.is_empty())
            || (!self.is_about_http() && other.is_about_http());
        shares_port && (reads_less || !self.demands.includes(&other.demands))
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
        unite(&mut rule.except, &wanted.except);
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
