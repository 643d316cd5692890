//! Budgets, and money.

use crate::{Invalid, is_unset};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;
use std::{fmt, str::FromStr};

/// Of any amount, so that sums cannot overflow.
const MOST: u64 = 1_000_000_000_000_000;

/// What is left out has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    #[serde(skip_serializing_if = "is_unset")]
    pub requests: Option<u64>,
    #[serde(skip_serializing_if = "is_unset")]
    pub tokens: Option<u64>,
    #[serde(skip_serializing_if = "is_unset")]
    pub usd: Option<Usd>,
    #[serde(skip_serializing_if = "is_unset")]
    pub irreversible: Option<u64>,
}

impl Budget {
    pub const MOST: u64 = MOST;

    /// Requests, tokens, millionths of a dollar, and irreversible effects.
    pub fn amounts(self) -> [Option<u64>; 4] {
        [self.requests, self.tokens, self.usd.map(|it| it.0), self.irreversible]
    }

    pub fn of([requests, tokens, usd, irreversible]: [Option<u64>; 4]) -> Budget {
        Budget { requests, tokens, usd: usd.map(Usd), irreversible }
    }

    pub fn is_set(self) -> bool {
        !is_unset(&self)
    }

    /// Whether model calls must be metered.
    pub fn counts_models(self) -> bool {
        self.tokens.is_some() || self.usd.is_some()
    }

    /// This one, and `other`'s limits where it has none.
    pub fn or(self, other: Budget) -> Budget {
        Budget::of(std::array::from_fn(|at| self.amounts()[at].or(other.amounts()[at])))
    }

    /// The lower of each.
    pub fn within(self, other: Budget) -> Budget {
        Budget::of(std::array::from_fn(|at| [self, other].iter().filter_map(|it| it.amounts()[at]).min()))
    }
}

/// Millionths of a US dollar.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Usd(pub u64);

impl Usd {
    /// From a JSON number or string.
    pub(crate) fn of(value: &Value) -> Result<Usd, Invalid> {
        match value {
            Value::String(text) => text.parse(),
            // Unlike JSON's, this form has no exponent.
            value => value.as_f64().map_or_else(|| value.to_string(), |it| it.to_string()).parse(),
        }
    }
}

/// It rounds up.
impl FromStr for Usd {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Usd, Invalid> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let is_plain =
            !whole.is_empty() && whole.bytes().chain(fraction.bytes()).all(|it| it.is_ascii_digit());
        let has_rest = fraction.bytes().skip(6).any(|digit| digit != b'0');
        let micros = format!("{whole}{fraction:0<6.6}").parse::<u64>().ok();
        let micros = micros.map(|it| it.saturating_add(u64::from(has_rest)));
        micros.filter(|it| is_plain && *it <= MOST).map(Usd).ok_or_else(|| {
            Invalid(format!("\"{text:.40}\" is not dollars from 0 to a billion, such as \"5.00\""))
        })
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fraction = format!("{:06}", self.0 % 1_000_000);
        write!(f, "{}.{:0<2}", self.0 / 1_000_000, fraction.trim_end_matches('0'))
    }
}

impl Serialize for Usd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Usd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Usd, D::Error> {
        Usd::of(&Value::deserialize(deserializer)?).map_err(Error::custom)
    }
}
