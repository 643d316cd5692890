//! The user's terminal.

use coppice_proto::api::Terminal;
use rustix::{
    stdio::{stdin, stdout},
    termios::{self, LocalModes, OptionalActions, Termios},
};
use std::io;

/// Puts the terminal back as it was when dropped.
pub struct Mode(Termios);

impl Mode {
    pub fn raw() -> io::Result<Mode> {
        Mode::set(Termios::make_raw)
    }

    pub fn hidden() -> io::Result<Mode> {
        Mode::set(|settings| settings.local_modes.remove(LocalModes::ECHO))
    }

    fn set(change: impl FnOnce(&mut Termios)) -> io::Result<Mode> {
        let before = termios::tcgetattr(stdin())?;
        let mut after = before.clone();
        change(&mut after);
        termios::tcsetattr(stdin(), OptionalActions::Now, &after)?;
        Ok(Mode(before))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

pub fn size() -> Terminal {
    let size = termios::tcgetwinsize(stdout())
        .or_else(|_| termios::tcgetwinsize(stdin()))
        .ok()
        .filter(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or(Terminal { columns: 80, rows: 24 }, |size| Terminal {
        columns: size.ws_col.into(),
        rows: size.ws_row.into(),
    })
}
