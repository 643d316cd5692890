//! A team's policy, in Cedar. It sees only calls that their grant allows, and can deny or defer them.
//!
//! Evaluating a statement costs more than passing a request on. So statements are grouped by the resource
//! in their scope, and each group remembers its answers by the facts that its statements read.

use crate::{Arguments, Denial, Effect, Invalid, Labels, Usd, path::Readings, slips};
use cedar_policy::{
    self as cedar, ActionConstraint, Authorizer, Context, Entities, Entity, EntityId, EntityUid, PolicyId,
    PolicySet, PrincipalConstraint, ResourceConstraint, RestrictedExpression as Literal, ValidationMode,
    Validator,
};
use lru::LruCache;
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    num::NonZeroUsize,
    sync::LazyLock,
};

const MAX_TEXT: usize = 128 << 10;
/// Of the operators and brackets in one statement, which bound how deep Cedar recurses.
const MAX_OPERATORS: usize = 256;
const STACK: usize = 64 << 20;
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// How many statements a decision names.
const MAX_NAMED: usize = 8;
const MAX_NAME: usize = 64;

const SCHEMA: &str = r#"
    entity Sandbox, Key, Agent, Host, Tool;
    entity Texts tags String;
    entity Numbers tags Long;
    action connect, http, tool appliesTo {
        principal: [Sandbox, Key, Agent],
        resource: [Host, Tool],
        context: {
            host: String, port: Long, public: Bool, method: String, path: String, secret: String,
            tool: String, args: Texts, numbers: Numbers, cents: Long,
            effect: String, history: Set<String>, speculative: Bool,
        },
    };"#;

static VALIDATOR: LazyLock<Validator> = LazyLock::new(|| {
    Validator::new(cedar::Schema::from_cedarschema_str(SCHEMA).expect("the schema above").0)
});

/// All that a policy can see of a call. What does not apply is empty.
#[derive(Clone, Copy, Default)]
pub struct Facts<'a> {
    /// The id of a sandbox, build or key.
    pub holder: &'a str,
    pub host: &'a str,
    pub port: u16,
    pub is_public: bool,
    pub method: &'a str,
    /// As it was sent.
    pub path: &'a str,
    pub secret: &'a str,
    pub tool: &'a str,
    pub arguments: Option<&'a Arguments>,
    pub amount: Option<Usd>,
    pub effect: Option<Effect>,
    pub history: Option<&'a Labels>,
    pub is_speculative: bool,
}

/// The parts of [`Facts`], by their names in Cedar.
const PARTS: [&str; 15] = [
    "principal",
    "action",
    "host",
    "port",
    "public",
    "method",
    "path",
    "secret",
    "tool",
    "args",
    "numbers",
    "cents",
    "effect",
    "history",
    "speculative",
];
/// Those that are known when a name is looked up.
const OF_LOOKUPS: [&str; 4] = ["principal", "host", "history", "speculative"];

fn uid(kind: &str, id: &str) -> EntityUid {
    EntityUid::from_type_name_and_id(kind.parse().expect("a type of the schema"), EntityId::new(id))
}

impl Facts<'_> {
    fn action(&self) -> &'static str {
        match (self.tool, self.method) {
            ("", "") => "connect",
            ("", _) => "http",
            _ => "tool",
        }
    }

    fn resource(&self) -> (&'static str, &str) {
        if self.tool.is_empty() { ("Host", self.host) } else { ("Tool", self.tool) }
    }

    /// `None` for a path that servers could read in different ways.
    fn part(&self, name: &str) -> Option<Value> {
        Some(match name {
            "principal" => self.holder.into(),
            "action" => self.action().into(),
            "host" => self.host.into(),
            "port" => self.port.into(),
            "public" => self.is_public.into(),
            "method" => self.method.to_ascii_uppercase().into(),
            "path" if self.path.is_empty() => "".into(),
            "path" => Readings::of(self.path)?.plain().into(),
            "secret" => self.secret.into(),
            "tool" => self.tool.into(),
            "args" | "numbers" => self.arguments.cloned().unwrap_or_default().into(),
            "cents" => self.amount.unwrap_or_default().0.div_ceil(10_000).into(),
            "effect" => self.effect.map_or("", Effect::name).into(),
            "history" => json!(Vec::from_iter(self.history.into_iter().flatten())),
            _ => self.is_speculative.into(),
        })
    }

    fn request(&self) -> Option<(cedar::Request, Entities)> {
        let (mut context, mut entities) = (Vec::new(), Vec::new());
        for name in PARTS.into_iter().skip(2) {
            let literal = match self.part(name).unwrap_or_else(|| "".into()) {
                Value::Object(arguments) => {
                    let id = uid(if name == "args" { "Texts" } else { "Numbers" }, "");
                    let tag = |(key, value): (String, Value)| match value {
                        Value::String(text) if name == "args" => Some((key, Literal::new_string(text))),
                        // So that a list cannot slip past a statement about a text.
                        value if name == "args" => Some((key, Literal::new_string(value.to_string()))),
                        value => Some((
                            key,
                            Literal::new_long(value.as_i64().or(value.as_f64().map(|it| it.ceil() as i64))?),
                        )),
                    };
                    entities.push(
                        Entity::new_with_tags(id.clone(), [], [], arguments.into_iter().filter_map(tag))
                            .ok()?,
                    );
                    Literal::new_entity_uid(id)
                }
                Value::Array(labels) => Literal::new_set(
                    labels.iter().flat_map(Value::as_str).map(|it| Literal::new_string(it.into())),
                ),
                Value::String(text) => Literal::new_string(text),
                Value::Bool(flag) => Literal::new_bool(flag),
                number => Literal::new_long(number.as_i64()?),
            };
            context.push((name.to_owned(), literal));
        }
        let principal = match self.holder.get(..2) {
            Some("ky") => uid("Key", self.holder),
            Some("ag") => uid("Agent", self.holder),
            _ => uid("Sandbox", self.holder),
        };
        let (action, (kind, id)) = (uid("Action", self.action()), self.resource());
        let request =
            cedar::Request::new(principal, action, uid(kind, id), Context::from_pairs(context).ok()?, None);
        Some((request.ok()?, Entities::from_entities(entities, None).ok()?))
    }
}

/// What a policy says of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Say {
    Allow,
    Defer,
    Deny(Denial),
}

/// The names of the statements that match: those that failed, forbids, forbids that defer, and permits.
type Matches = [Vec<String>; 4];

struct Group {
    /// Forbids, forbids that defer, and permits.
    sets: [PolicySet; 3],
    reads: BTreeSet<&'static str>,
    known: Mutex<LruCache<blake3::Hash, Matches>>,
}

impl Default for Group {
    fn default() -> Group {
        Group { sets: Default::default(), reads: BTreeSet::new(), known: LruCache::sparse(REMEMBERED).into() }
    }
}

impl Group {
    fn ask(&self, facts: &Facts<'_>, matches: &mut Matches) -> Result<(), Denial> {
        let read = self.reads.iter().map(|name| facts.part(name)).collect::<Option<Value>>();
        let key = blake3::hash(read.ok_or(Denial::AmbiguousPath)?.to_string().as_bytes());
        let known = self.known.lock().get(&key).cloned();
        let own = match known {
            Some(own) => own,
            None => {
                // Cedar gives up on a short stack, and the answer must not depend on who asks.
                let own = stacker::grow(STACK, || self.evaluate(facts)).ok_or(Denial::PolicyError)?;
                self.known.lock().put(key, own.clone());
                own
            }
        };
        matches.iter_mut().zip(own).for_each(|(all, own)| all.extend(own));
        Ok(())
    }

    fn evaluate(&self, facts: &Facts<'_>) -> Option<Matches> {
        let ((request, entities), mut matches) = (facts.request()?, Matches::default());
        for (at, set) in self.sets.iter().enumerate().filter(|(_, set)| !set.is_empty()) {
            let response = Authorizer::new().is_authorized(&request, set, &entities);
            let failed = response
                .diagnostics()
                .errors()
                .map(|cedar::AuthorizationError::PolicyEvaluationError(it)| it.policy_id());
            matches[0].extend(failed.map(|id| AsRef::<str>::as_ref(id).to_owned()));
            matches[at + 1]
                .extend(response.diagnostics().reason().map(|id| AsRef::<str>::as_ref(id).to_owned()));
        }
        Some(matches)
    }
}

/// An empty one allows whatever it is asked.
#[derive(Default)]
pub struct Policy {
    pub version: u64,
    /// By name: whether each permits, and its text.
    statements: BTreeMap<String, (bool, String)>,
    general: Group,
    /// By the id of a host or tool.
    specific: HashMap<(&'static str, String), Group>,
    /// The forbids that leave nothing to ask of a host.
    lookups: Group,
    is_broken: bool,
}

/// The parts of the facts that a statement's conditions read, given its JSON form.
fn note_reads(json: &Value, reads: &mut BTreeSet<&'static str>) {
    // A statement can name the entities that hold the arguments, and so read them without the context.
    reads.extend(json.get("hasTag").or(json.get("getTag")).map(|_| "args"));
    let attribute = json.get(".").filter(|it| it["left"]["Var"] == "context").map(|it| &it["attr"]);
    match (attribute, json.get("Var").and_then(Value::as_str), json) {
        (Some(name), ..) => reads.extend(PARTS.iter().filter(|part| name == **part)),
        (_, Some("context"), _) => reads.extend(PARTS),
        (_, Some("resource"), _) => reads.extend(["host", "tool"]),
        (_, Some(name), _) => reads.extend(PARTS.iter().filter(|part| name == **part)),
        (.., Value::Object(fields)) => fields.values().for_each(|it| note_reads(it, reads)),
        (.., Value::Array(items)) => items.iter().for_each(|it| note_reads(it, reads)),
        _ => {}
    }
}

/// The most operators that any statement has, leaving out strings and comments.
fn most_operators(text: &str) -> usize {
    let (mut characters, mut closers, mut last) = (text.chars(), Vec::<char>::new(), ' ');
    let (mut count, mut most) = (0_usize, 0_usize);
    while let Some(character) = characters.next() {
        match character {
            '"' => {
                while let Some(inner) = characters.next().filter(|it| *it != '"') {
                    if inner == '\\' {
                        characters.next();
                    }
                }
            }
            '/' if characters.as_str().starts_with('/') => {
                _ = characters.find(|it| matches!(it, '\n' | '\r'))
            }
            // Cedar's parser goes on after an error, so inside brackets this ends nothing.
            ';' if closers.is_empty() => count = 0,
            '&' | '|' if last == character => {}
            'f' if last == 'i' => count += 1,
            _ => count += usize::from("([{&|+-*/%.!".contains(character)),
        }
        match character {
            '(' => closers.push(')'),
            '[' => closers.push(']'),
            '{' => closers.push('}'),
            _ => _ = closers.pop_if(|closer| *closer == character),
        }
        (most, last) = (most.max(count), character);
    }
    most
}

impl Policy {
    /// It is checked against the schema.
    pub fn parse(text: &str, version: u64) -> Result<Policy, Invalid> {
        if text.len() > MAX_TEXT || most_operators(text) > MAX_OPERATORS {
            return Err(Invalid(format!(
                "a policy has at most {} KiB, and {MAX_OPERATORS} operators in a statement",
                MAX_TEXT >> 10
            )));
        }
        stacker::grow(STACK, || Policy::read(text, version))
    }

    /// For one that was stored and cannot be read. It denies everything.
    pub fn broken(version: u64) -> Policy {
        Policy { version, is_broken: true, ..Policy::default() }
    }

    fn read(text: &str, version: u64) -> Result<Policy, Invalid> {
        let describe = |error: &dyn miette::Diagnostic| {
            let offset = error.labels().and_then(|mut labels| labels.next()).map(|it| it.offset());
            let line = offset.map(|offset| {
                format!("line {}: ", text.bytes().take(offset).filter(|it| *it == b'\n').count() + 1)
            });
            let help = error.help().map(|help| format!("; {help}"));
            Invalid(format!("{}{error}{}", line.unwrap_or_default(), help.unwrap_or_default()))
        };
        let set = text.parse::<PolicySet>().map_err(|error| describe(&error))?;
        if set.templates().next().is_some() {
            return Err(Invalid("a policy cannot have templates".into()));
        }
        if let Some(error) = VALIDATOR.validate(&set, ValidationMode::Strict).validation_errors().next() {
            return Err(describe(error));
        }
        let mut policy = Policy { version, ..Policy::default() };
        set.policies().try_for_each(|statement| policy.add(statement)).map(|()| policy).map_err(Invalid)
    }

    fn add(&mut self, statement: &cedar::Policy) -> Result<(), String> {
        let name = statement.annotation("id").unwrap_or(statement.id().as_ref());
        let (permits, defers) =
            (statement.effect() == cedar::Effect::Permit, statement.annotation("defer").is_some());
        if permits && defers {
            return Err(format!("{name}: @defer goes on a forbid"));
        }
        if !(1..=MAX_NAME).contains(&name.len())
            || self.statements.insert(name.into(), (permits, statement.to_string())).is_some()
        {
            return Err(format!("@id(\"{name:.70}\") must be unique, and 1 to {MAX_NAME} bytes"));
        }
        let (json, mut reads) = (statement.to_json().map_err(|error| error.to_string())?, BTreeSet::new());
        if let Some(slip) = slips::find(statement, &json) {
            return Err(format!("{name}: {slip}"));
        }
        note_reads(&json["conditions"], &mut reads);
        reads.extend((statement.principal_constraint() != PrincipalConstraint::Any).then_some("principal"));
        reads.extend((statement.action_constraint() != ActionConstraint::Any).then_some("action"));
        let is_of_lookups = !permits && !defers && reads.iter().all(|it| OF_LOOKUPS.contains(it));
        let group = match statement.resource_constraint() {
            ResourceConstraint::Any => &mut self.general,
            ResourceConstraint::Eq(it) | ResourceConstraint::In(it) => {
                let kind = if it.type_name().basename() == "Tool" { "Tool" } else { "Host" };
                self.specific.entry((kind, it.id().unescaped().into())).or_default()
            }
            _ => {
                reads.extend(["host", "tool"]);
                &mut self.general
            }
        };
        self.lookups.reads.extend(OF_LOOKUPS);
        group.reads.extend(reads);
        let sets = [&mut group.sets[if permits { 2 } else { usize::from(defers) }]].into_iter();
        for set in sets.chain(is_of_lookups.then_some(&mut self.lookups.sets[0])) {
            set.add(statement.new_id(PolicyId::new(name))).map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.statements.is_empty() && !self.is_broken
    }

    pub fn statement(&self, name: &str) -> Option<&str> {
        self.statements.get(name).map(|it| &*it.1)
    }

    /// Also returns the names of the statements that decided it.
    pub fn judge(&self, facts: &Facts<'_>) -> (Say, Vec<String>) {
        let (kind, id) = facts.resource();
        let own = self.specific.get(&(kind, id.to_owned()));
        self.judge_by([&self.general].into_iter().chain(own), facts, Say::Deny(Denial::PolicyNotPermitted))
    }

    /// A look-up needs no permit.
    pub fn judge_lookup(&self, facts: &Facts<'_>) -> (Say, Vec<String>) {
        self.judge_by([&self.lookups].into_iter(), facts, Say::Allow)
    }

    fn judge_by<'a>(
        &self,
        mut groups: impl Iterator<Item = &'a Group>,
        facts: &Facts<'_>,
        unpermitted: Say,
    ) -> (Say, Vec<String>) {
        let mut matches = Matches::default();
        if self.is_empty() {
            return (Say::Allow, Vec::new());
        }
        let asked = if self.is_broken {
            Err(Denial::PolicyError)
        } else {
            groups.try_for_each(|it| it.ask(facts, &mut matches))
        };
        let (say, mut names) = match (asked, matches) {
            (Err(denial), _) => (Say::Deny(denial), Vec::new()),
            (_, [failed, ..]) if !failed.is_empty() => (Say::Deny(Denial::PolicyError), failed),
            (_, [_, forbids, ..]) if !forbids.is_empty() => (Say::Deny(Denial::PolicyForbids), forbids),
            (_, [.., permits]) if permits.is_empty() => (unpermitted, permits),
            (_, [.., defers, _]) if !defers.is_empty() => (Say::Defer, defers),
            (_, [.., permits]) => (Say::Allow, permits),
        };
        names.sort();
        names.truncate(MAX_NAMED);
        (say, names)
    }

    /// The texts of its permits or of its forbids. An empty policy is one that permits everything.
    fn texts(&self, permits: bool) -> BTreeSet<&str> {
        let texts = self.statements.values().filter(|it| it.0 == permits).map(|it| &*it.1);
        texts.chain((permits && self.is_empty()).then_some(PERMIT_ALL)).collect()
    }

    /// Whether `next` has a new permit or lacks a forbid. What the statements mean is not compared.
    pub fn is_widened_by(&self, next: &Policy) -> bool {
        let is_narrower =
            next.texts(true).is_subset(&self.texts(true)) && self.texts(false).is_subset(&next.texts(false));
        !(self.is_empty() || is_narrower)
    }

    /// This policy's text, with the widening from `before` to `after` taken back.
    pub fn without(&self, before: &Policy, after: &Policy) -> String {
        let [added, removed] = [(after, before, true), (before, after, false)]
            .map(|(a, b, permits)| &a.texts(permits) - &b.texts(permits));
        let mut texts = &(&self.texts(true) - &added) | &(&self.texts(false) | &removed);
        // A permit that was edited goes back to its old form.
        if !added.is_disjoint(&self.texts(true)) {
            texts.extend(&before.texts(true) - &after.texts(true));
        }
        let name = |text: &str| {
            [self, before]
                .into_iter()
                .flat_map(|it| &it.statements)
                .find(|it| it.1.1 == text)
                .map(|it| it.0.clone())
        };
        let mut seen = BTreeSet::new();
        let distinct = |text: &str| {
            let name = name(text).unwrap_or_default();
            let [id, was] = ["id", "was"].map(|key| format!("@{key}(\"{name}\")"));
            // Both forms of an edited forbid stay, and cannot share a name.
            let is_taken = text.contains(&id) && !seen.insert(name);
            if is_taken { text.replacen(&id, &was, 1) } else { text.to_owned() }
        };
        let text = Vec::from_iter(texts.into_iter().map(distinct)).join("\n\n");
        if text.is_empty() { FORBID_ALL.into() } else { text + "\n" }
    }
}

const PERMIT_ALL: &str = "permit (principal, action, resource);";
const FORBID_ALL: &str = "forbid (principal, action, resource);\n";
