//! What a tool's argument must be.

use crate::{Denial, Invalid, is_unset};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_TEXT: usize = 1024;
const MAX_CHOICES: usize = 256;

/// Each part that is given must hold, for every item of a list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bound {
    #[serde(skip_serializing_if = "is_unset")]
    pub under: Option<String>,
    #[serde(skip_serializing_if = "is_unset")]
    pub like: Option<String>,
    #[serde(skip_serializing_if = "is_unset")]
    pub one_of: Option<Vec<String>>,
    #[serde(skip_serializing_if = "is_unset")]
    pub min: Option<f64>,
    #[serde(skip_serializing_if = "is_unset")]
    pub max: Option<f64>,
    #[serde(skip_serializing_if = "is_unset")]
    pub max_length: Option<u64>,
}

fn is_glob(segment: &str) -> bool {
    segment.contains(['*', '?', '[', '{'])
}

/// `None` for a path that is relative, or that a server or its shell could make climb.
fn segments(path: &str) -> Option<Vec<&str>> {
    let segments: Vec<_> = path.strip_prefix('/')?.split('/').filter(|it| !["", "."].contains(it)).collect();
    let climbs = |it: &&str| *it == ".." || it.contains('{') || (is_glob(it) && it.starts_with(['.', '[']));
    let is_odd = path.contains(|it: char| it.is_control() || it == '\\');
    (!is_odd && !segments.iter().any(climbs)).then_some(segments)
}

/// `None` if that depends on how the path is read.
fn is_under(path: &str, folder: &str) -> Option<bool> {
    let (path, folder) = (segments(path)?, segments(folder)?);
    let is_inside = path.starts_with(&folder);
    let could_be = |(own, wanted): (&&str, &&str)| is_glob(own) || own.eq_ignore_ascii_case(wanted);
    // What is done to a folder above it is done to it too.
    let mut pairs = path.iter().zip(&folder).take_while(|(own, _)| !own.contains("**"));
    (is_inside || !pairs.all(could_be)).then_some(is_inside)
}

/// `*` stands for any run of characters.
pub fn is_like(text: &str, pattern: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return text == pattern };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

/// `None` if that depends on whether the server minds case.
fn is_among(text: &str, patterns: &[String], test: fn(&str, &str) -> bool) -> Option<bool> {
    if patterns.iter().any(|pattern| test(text, pattern)) {
        return Some(true);
    }
    let text = text.to_lowercase();
    (!patterns.iter().any(|pattern| test(&text, &pattern.to_lowercase()))).then_some(false)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl Bound {
    pub(crate) fn check(&self) -> Result<(), Invalid> {
        let mut texts = self.under.iter().chain(&self.like).chain(self.one_of.iter().flatten());
        let why = if is_unset(self) {
            "needs one of under, like, one_of, min, max and max_length".into()
        } else if self.under.as_ref().is_some_and(|it| segments(it).is_none() || is_glob(it)) {
            "takes for `under` an absolute path with no wildcard or `..`".into()
        } else if self.one_of.as_ref().is_some_and(|it| !(1..=MAX_CHOICES).contains(&it.len())) {
            format!("takes 1 to {MAX_CHOICES} values for `one_of`")
        } else if texts.any(|it| it.len() > MAX_TEXT) {
            format!("takes texts of at most {MAX_TEXT} bytes")
        } else if self.min.iter().chain(&self.max).any(|it| !it.is_finite())
            || self.min.zip(self.max).is_some_and(|(a, b)| a > b)
        {
            "takes a `min` that is at most its `max`".into()
        } else {
            return Ok(());
        };
        Err(Invalid(format!("a bound {why}")))
    }

    /// For each part: whether it holds, or `None` if the value is of another kind, and the denial if it does not.
    fn tests(&self, value: &Value) -> impl Iterator<Item = (Option<bool>, Denial)> {
        let (text, number) = (value.as_str(), value.as_f64());
        let scalar =
            text.map(String::from).or((value.is_boolean() || value.is_i64()).then(|| value.to_string()));
        let scope = [
            self.under.as_ref().map(|folder| is_under(text?, folder)),
            self.like.as_ref().map(|pattern| is_among(text?, std::slice::from_ref(pattern), is_like)),
            self.one_of.as_ref().map(|choices| is_among(scalar.as_deref()?, choices, |a, b| a == b)),
        ];
        let bounds = [
            self.min.map(|min| Some(number? >= min)),
            self.max.map(|max| Some(number? <= max)),
            self.max_length.map(|most| Some(text?.chars().count() as u64 <= most)),
        ];
        let with = |denial| move |holds| (holds, denial);
        let scope = scope.into_iter().flatten().map(with(Denial::OutOfScope));
        scope.chain(bounds.into_iter().flatten().map(with(Denial::OutOfBounds)))
    }

    /// A server has defaults of its own, so a value that is missing or empty is not within any bound.
    pub(crate) fn admits(&self, value: Option<&Value>) -> Result<(), Denial> {
        let items = value.map(items).filter(|it| !it.is_empty()).unwrap_or(&[Value::Null]);
        let mut tests = items.iter().flat_map(|item| self.tests(item));
        tests.find(|(holds, _)| *holds != Some(true)).map_or(Ok(()), |(_, denial)| Err(denial))
    }

    /// Whether any item could be within it, as denials and demands ask.
    pub(crate) fn touches(&self, value: Option<&Value>) -> bool {
        value.map(items).unwrap_or_default().iter().any(|item| self.tests(item).all(|it| it.0 != Some(false)))
    }

    /// `inner`, with the parts that it lacks, unless one of its own is looser or the two exclude each other.
    pub(crate) fn fit(&self, inner: &Bound) -> Option<Bound> {
        fn part<T: Clone>(
            outer: &Option<T>,
            inner: &Option<T>,
            covers: fn(&T, &T) -> bool,
        ) -> Option<Option<T>> {
            let is_looser =
                outer.as_ref().zip(inner.as_ref()).is_some_and(|(outer, inner)| !covers(outer, inner));
            (!is_looser).then(|| inner.clone().or_else(|| outer.clone()))
        }
        let fitted = Bound {
            under: part(&self.under, &inner.under, |outer, inner| is_under(inner, outer) == Some(true))?,
            // The inner one's stars can only fall where the outer one's do.
            like: part(&self.like, &inner.like, |outer, inner| is_like(inner, outer))?,
            one_of: part(&self.one_of, &inner.one_of, |outer, inner| {
                inner.iter().all(|it| outer.contains(it))
            })?,
            min: part(&self.min, &inner.min, f64::le)?,
            max: part(&self.max, &inner.max, f64::ge)?,
            max_length: part(&self.max_length, &inner.max_length, u64::ge)?,
        };
        // Or the grant could be stored, and not read again.
        fitted.check().is_ok().then_some(fitted)
    }
}
