//! Page tokens: the place of the last row that was returned.

use super::check;
use crate::{Result, catalog::Page};

pub fn page(size: Option<u32>, token: Option<&str>) -> Result<Page> {
    let after = match token.filter(|token| !token.is_empty()) {
        None => Some((0, String::new())),
        Some(token) => token
            .split_once('-')
            .filter(|(_, id)| check::is_name(id))
            .and_then(|(time, id)| Some((time.parse().ok()?, id.into()))),
    };
    let after = after.ok_or_else(|| check::invalid("page_token is not one that this server gave out"))?;
    // One more than is wanted, to learn whether there is a next page.
    Ok(Page { after, limit: i64::from(check::within("page_size", size.unwrap_or(100), 1..=1000)?) + 1 })
}

/// Cuts `rows` to the page's size, and returns the next page's token.
pub fn next_token<T>(rows: &mut Vec<T>, page: &Page, place: impl Fn(&T) -> (i64, &str)) -> Option<String> {
    if rows.len() < page.limit as usize {
        return None;
    }
    rows.pop();
    rows.last().map(place).map(|(time, id)| format!("{time}-{id}"))
}
