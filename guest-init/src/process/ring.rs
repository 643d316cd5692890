//! The latest output of one process, addressed by offset.

use coppice_proto::guest::{Gap, Output, reply::Kind};
use std::collections::VecDeque;

const CAPACITY: usize = 4 << 20;
pub const PIECE: usize = 32 << 10;
/// Charged for each piece, so that one-byte writes to stdout and stderr in turn stay bounded too.
const PIECE_OVERHEAD: usize = 64;

struct Piece {
    offset: u64,
    stderr: bool,
    data: Vec<u8>,
}

#[derive(Default)]
pub struct Ring {
    pieces: VecDeque<Piece>,
    pub end: u64,
    pub cost: usize,
}

impl Ring {
    /// Appends `data`, and drops old pieces that end at or before `keep_from` while over capacity.
    pub fn push(&mut self, stderr: bool, data: &[u8], keep_from: u64) {
        match self.pieces.back_mut() {
            Some(last) if last.stderr == stderr && last.data.len() + data.len() <= PIECE => {
                last.data.extend(data)
            }
            _ => {
                self.pieces.push_back(Piece { offset: self.end, stderr, data: data.to_vec() });
                self.cost += PIECE_OVERHEAD;
            }
        }
        self.end += data.len() as u64;
        self.cost += data.len();
        while let Some(oldest) =
            self.pieces.pop_front_if(|piece| self.cost > CAPACITY && piece.end() <= keep_from)
        {
            self.cost -= oldest.data.len() + PIECE_OVERHEAD;
        }
    }

    /// What follows `offset`, and the offset after that.
    pub fn read(&self, offset: u64) -> Option<(Kind, u64)> {
        let piece = self.pieces.get(self.pieces.partition_point(|piece| piece.end() <= offset))?;
        let Some(skip) = offset.checked_sub(piece.offset) else {
            return Some((Kind::Gap(Gap { from: offset, to: piece.offset }), piece.offset));
        };
        let data = piece.data[skip as usize..].to_vec().into();
        Some((Kind::Output(Output { offset, stderr: piece.stderr, data }), piece.end()))
    }
}

impl Piece {
    fn end(&self) -> u64 {
        self.offset + self.data.len() as u64
    }
}
