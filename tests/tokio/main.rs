//! The tokio adapter, on each provider that needs no device and on both kinds of runtime.
#![cfg(feature = "tokio")]

mod calls;
mod closing;
mod connections;
mod dropping;
mod kinds;
mod operations;
mod races;
mod rig;
mod room;
mod statistics;
mod streams;
