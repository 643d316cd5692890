//! The wildcards of a Dockerfile, which the planner and the builder must read alike.

pub fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// `*` also takes a slash, so give it one name at a time. A malformed pattern matches only itself.
pub fn matcher(pattern: &str) -> impl Fn(&str) -> bool + use<> {
    let (plain, mut spelt) = (pattern.to_owned(), pattern.replace("[^", "[!"));
    while spelt.contains("**") {
        spelt = spelt.replace("**", "*");
    }
    let wild = glob::Pattern::new(&spelt).ok().filter(|_| is_pattern(pattern));
    move |text| plain == text || wild.as_ref().is_some_and(|pattern| pattern.matches(text))
}
