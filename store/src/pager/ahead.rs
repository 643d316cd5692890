//! Tells from a file's reads which pages are likely to be next, so that they are decoded while the guest works on the last.

use std::ops::Range;

/// A reader gets nothing ahead until it has read this many pages in a row.
const LEAST_RUN: u64 = 128;
const MOST_AHEAD: u64 = 1024;
/// Parts of one request can arrive out of order.
const SLACK: u64 = 256;
/// Smaller steps are not worth a task.
const STEP: u64 = 128;

#[derive(Default)]
pub struct Ahead {
    /// How many pages have been read in a row, and where those end.
    run: u64,
    end: u64,
    asked_until: u64,
}

impl Ahead {
    /// Returns the pages to decode, none of which it has returned in this run.
    pub fn after(&mut self, read: Range<u64>) -> Option<Range<u64>> {
        let length = read.end - read.start;
        if read.start.abs_diff(self.end) > SLACK.min(4 * length) {
            *self = Ahead::default();
        }
        (self.run, self.end) = (self.run + length, self.end.max(read.end));
        let wanted = self.end.max(self.asked_until)..self.end + self.run.min(MOST_AHEAD);
        (self.run >= LEAST_RUN && wanted.end >= wanted.start + STEP).then(|| {
            self.asked_until = wanted.end;
            wanted
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(length: u64, starts: impl Iterator<Item = u64>) -> Vec<Range<u64>> {
        let mut ahead = Ahead::default();
        starts.filter_map(|start| ahead.after(start..start + length)).collect()
    }

    #[test]
    fn only_a_long_run_is_read_ahead_and_no_page_twice() {
        assert_eq!(asked(1, (0..1000).map(|at| at * 7919 % 4096)), []);
        assert_eq!(asked(32, (0..3).map(|at| at * 32)), []);
        let all = asked(32, (0..100).map(|at| at * 32));
        assert!(all.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert_eq!((all[0].start, all[all.len() - 1].end), (LEAST_RUN, 3200 + MOST_AHEAD));
    }
}
