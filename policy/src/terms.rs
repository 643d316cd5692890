//! The terms that a tool is registered on, which hold whatever a grant says, and the canonical call.

use crate::{Bound, Demands, Denial, Effect, Invalid, Labels, Span, Usd};
use serde::Deserialize;
use serde_json::Value;
use std::{collections::BTreeMap, fmt, num::NonZeroU32, str::FromStr};

const MAX_CONDITIONS: usize = 8;
const MAX_DETAIL: usize = 1000;

pub type Arguments = serde_json::Map<String, Value>;

/// A denial, and what the caller needs to put it right.
#[derive(Clone, Debug, PartialEq)]
pub struct Objection {
    pub denial: Denial,
    pub detail: Option<String>,
}

impl From<Denial> for Objection {
    fn from(denial: Denial) -> Objection {
        Objection { denial, detail: None }
    }
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.denial.fmt(f)?;
        self.detail.iter().try_for_each(|detail| write!(f, " ({detail})"))
    }
}

impl Objection {
    pub fn new(denial: Denial, detail: impl fmt::Display) -> Objection {
        Objection { denial, detail: Some(detail.to_string().chars().take(MAX_DETAIL).collect()) }
    }

    pub(crate) fn check<'a>(
        bounds: &BTreeMap<String, Bound>,
        find: impl Fn(&str) -> Option<&'a Value>,
    ) -> Result<(), Objection> {
        bounds.iter().try_for_each(|(name, bound)| {
            let wanted = || serde_json::to_string(bound).unwrap_or_default();
            bound
                .admits(find(name))
                .map_err(|denial| Objection::new(denial, format!("{name} must be {}", wanted())))
        })
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Normal {
    /// With no `.`, `..`, or repeated or final slash.
    Path,
    Trim,
    Lowercase,
}

impl Normal {
    fn apply(self, value: &mut Value) {
        match (self, value) {
            (_, Value::Array(items)) => items.iter_mut().for_each(|item| self.apply(item)),
            (Normal::Trim, Value::String(text)) => *text = text.trim().into(),
            (Normal::Lowercase, Value::String(text)) => *text = text.to_lowercase(),
            (Normal::Path, Value::String(text)) if text.starts_with('/') => {
                let mut kept = Vec::new();
                for segment in text.split('/') {
                    match segment {
                        "" | "." => {}
                        ".." => drop(kept.pop()),
                        name => kept.push(name),
                    }
                }
                *text = format!("/{}", kept.join("/"));
            }
            _ => {}
        }
    }
}

/// `CALLS/SPAN`, such as `10/1m`.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub calls: NonZeroU32,
    pub per: Span,
}

impl FromStr for Rate {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Rate, Invalid> {
        let rate = text.split_once('/').and_then(|(calls, per)| {
            Some(Rate { calls: calls.trim().parse().ok()?, per: per.trim().parse().ok()? })
        });
        rate.ok_or_else(|| Invalid(format!("{text:?} is not a rate such as \"10/1m\"")))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.calls, self.per)
    }
}

/// A call of another tool of the same server.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub tool: String,
    #[serde(default)]
    args: Arguments,
}

impl Step {
    /// A string that is all `${POINTER}` becomes that part of `known`. `None` if there is no such part.
    pub fn arguments(&self, known: &Value) -> Option<Arguments> {
        fn fill(value: &Value, known: &Value) -> Option<Value> {
            Some(match value {
                Value::Array(items) => items.iter().map(|item| fill(item, known)).collect::<Option<_>>()?,
                Value::Object(fields) => fill_all(fields, known)?.into(),
                _ => match value.as_str().and_then(|text| text.strip_prefix("${")?.strip_suffix('}')) {
                    Some(pointer) => known.pointer(pointer)?.clone(),
                    None => value.clone(),
                },
            })
        }
        fn fill_all(fields: &Arguments, known: &Value) -> Option<Arguments> {
            fields.iter().map(|(name, value)| Some((name.clone(), fill(value, known)?))).collect()
        }
        fill_all(&self.args, known)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    /// Without it, the condition is about the call's own result.
    pub call: Option<Step>,
    /// By JSON pointer.
    #[serde(default)]
    expect: BTreeMap<String, Bound>,
}

impl Condition {
    /// Says what does not hold.
    pub fn judge(&self, result: &Value) -> Result<(), String> {
        Objection::check(&self.expect, |pointer| result.pointer(pointer))
            .map_err(|it| it.detail.unwrap_or_default())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ToolTerms {
    effect: Option<Effect>,
    normalize: BTreeMap<String, Normal>,
    args: BTreeMap<String, Bound>,
    pub rate: Option<Rate>,
    amount: Option<String>,
    approval: bool,
    marks: Labels,
    pub before: Vec<Condition>,
    pub after: Vec<Condition>,
    pub compensation: Option<Step>,
}

/// A call that is normalised, fits its tool's schema and is within that one's outer scope.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolCall {
    pub name: String,
    /// With their keys in order.
    pub arguments: Arguments,
    pub amount: Option<Usd>,
    pub(crate) effect: Effect,
    pub(crate) demands: Demands,
}

impl ToolTerms {
    pub fn effect(&self) -> Effect {
        self.effect.unwrap_or(if self.compensation.is_some() {
            Effect::Compensatable
        } else {
            Effect::Irreversible
        })
    }

    fn demands(&self) -> Demands {
        Demands { approval: self.approval, marks: self.marks.clone(), ..Demands::default() }
    }

    /// The arguments that it speaks of.
    pub fn arguments(&self) -> impl Iterator<Item = &String> {
        self.normalize.keys().chain(self.args.keys()).chain(&self.amount)
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.before.iter().chain(&self.after)
    }

    pub fn check(&self) -> Result<(), Invalid> {
        let expected = || self.conditions().flat_map(|condition| &condition.expect);
        let why = if self.conditions().count() > MAX_CONDITIONS {
            format!("a tool has at most {MAX_CONDITIONS} conditions")
        } else if self.before.iter().any(|condition| condition.call.is_none()) {
            "a condition in `before` needs a `call`".into()
        } else if self.conditions().any(|condition| condition.expect.is_empty()) {
            "a condition must `expect` something".into()
        } else if expected().any(|(pointer, _)| !pointer.starts_with('/')) {
            "the keys of `expect` are JSON pointers, such as \"/json/state\"".into()
        } else {
            self.demands().check()?;
            return self.args.values().chain(expected().map(|it| it.1)).try_for_each(Bound::check);
        };
        Err(Invalid(why))
    }

    pub fn admit(&self, name: &str, schema: &Schema, arguments: Arguments) -> Result<ToolCall, Objection> {
        let mut value = Value::Object(arguments);
        for (name, normal) in &self.normalize {
            value.get_mut(name).into_iter().for_each(|it| normal.apply(it));
        }
        value.sort_all_objects();
        let invalid = |why: &dyn fmt::Display| Objection::new(Denial::InvalidArguments, why);
        schema.schemas.validate(&value, schema.root).map_err(|error| {
            invalid(&Vec::from_iter(error.causes.iter().map(ToString::to_string)).join("; "))
        })?;
        Objection::check(&self.args, |name| value.get(name))?;
        let amount = self.amount.as_ref().map(|name| match &value[name] {
            Value::Null => Err(invalid(&format!("give {name}, which is what the call costs"))),
            given => Usd::of(given).map_err(|why| invalid(&format!("{name}: {why}"))),
        });
        let amount = amount.transpose()?;
        let arguments = value.as_object_mut().map(std::mem::take).unwrap_or_default();
        Ok(ToolCall { name: name.into(), arguments, amount, effect: self.effect(), demands: self.demands() })
    }
}

/// A tool's JSON Schema, compiled.
pub struct Schema {
    schemas: boon::Schemas,
    root: boon::SchemaIndex,
}

impl Schema {
    pub fn compile(schema: Value) -> Result<Schema, Invalid> {
        const PLACE: &str = "tool:///input";
        let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
        // The default one would read this machine's files for a `$ref`.
        compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
        let invalid = |error| Invalid(format!("{error:#}"));
        compiler.add_resource(PLACE, schema).map_err(invalid)?;
        Ok(Schema { root: compiler.compile(PLACE, &mut schemas).map_err(invalid)?, schemas })
    }
}
