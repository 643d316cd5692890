//! Sizes as people type and read them.

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Every unit is a power of 1,024, as in Docker: `2g`, `2GB` and `2GiB` are the same.
pub fn parse(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let spelt = |full: &str| {
        [full, &full.replace('i', ""), &full[..1]].iter().any(|form| form.eq_ignore_ascii_case(unit))
    };
    let power = UNITS.iter().position(|full| spelt(full));
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => Ok((number * 1024f64.powi(power as i32)) as u64),
        _ => Err("write a size with its unit, such as 512MiB or 2g".into()),
    }
}

pub fn show(bytes: u64) -> String {
    let power = (bytes.checked_ilog(1024).unwrap_or(0) as usize).min(UNITS.len() - 1);
    format!(
        "{}{}",
        format!("{:.1}", bytes as f64 / 1024f64.powi(power as i32)).trim_end_matches(".0"),
        UNITS[power]
    )
}
