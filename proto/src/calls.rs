//! What holds of a call to a guest, for every layer that it passes.

use crate::guest::{files::Action, request::Call};

impl Call {
    /// Whether the guest may be different for it, apart from the time that it takes.
    pub fn could_change(&self) -> bool {
        match self {
            Call::Files(it) => !matches!(
                it.action,
                Some(Action::Stat(_) | Action::List(_) | Action::Read(_) | Action::Watch(_))
            ),
            Call::Read(_)
            | Call::List(_)
            | Call::ReadFile(_)
            | Call::ReadArchive(_)
            | Call::Watcher(_)
            | Call::Usage(_) => false,
            _ => true,
        }
    }
}
