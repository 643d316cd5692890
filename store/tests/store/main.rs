//! The store through its public interface, on a directory that passes for a remote one.

mod cache;
mod collection;
mod damage;
mod fleet;
mod formats;
mod maps;
mod peers;
mod rig;
