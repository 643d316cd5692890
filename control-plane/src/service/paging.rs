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

/// Reads on from `page` until it has a page of the rows that are wanted. Also returns the next page's token.
pub async fn search<T, F: Future<Output = Result<Vec<T>>>>(
    mut page: Page,
    read: impl Fn(Page) -> F,
    place: impl Fn(&T) -> (i64, &str),
    is_wanted: impl Fn(&T) -> bool,
) -> Result<(Vec<T>, Option<String>)> {
    let (mut found, limit) = (Vec::new(), page.limit.max(100));
    while found.len() < page.limit as usize {
        let rows = read(Page { after: page.after.clone(), limit }).await?;
        let last = rows.get(limit as usize - 1).map(&place).map(|(time, id)| (time, id.into()));
        found.extend(rows.into_iter().filter(&is_wanted));
        // Only a full batch can have more after it.
        let Some(last) = last else { break };
        page.after = last;
    }
    found.truncate(page.limit as usize);
    let next = next_token(&mut found, &page, place);
    Ok((found, next))
}

/// Cuts `rows` to the page's size, and returns the next page's token.
pub fn next_token<T>(rows: &mut Vec<T>, page: &Page, place: impl Fn(&T) -> (i64, &str)) -> Option<String> {
    if rows.len() < page.limit as usize {
        return None;
    }
    rows.pop();
    rows.last().map(place).map(|(time, id)| format!("{time}-{id}"))
}
