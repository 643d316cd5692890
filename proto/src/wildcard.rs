//! The wildcards of a Dockerfile, which the planner and the builder must read alike.

pub fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// `*` also takes a slash, so give it one name at a time. A malformed pattern matches only itself.
pub fn matches(pattern: &str, text: &str) -> bool {
    let mut spelt = pattern.replace("[^", "[!");
    while spelt.contains("**") {
        spelt = spelt.replace("**", "*");
    }
    pattern == text || glob::Pattern::new(&spelt).is_ok_and(|pattern| pattern.matches(text))
}
