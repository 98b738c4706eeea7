//! The protocols, each with both of its sides. Nothing here does I/O or reads a clock.

pub(crate) mod atomic;
pub(crate) mod eager;
mod op;
pub(crate) mod race;
mod regions;
pub(crate) mod rma;
pub(crate) mod rndv;

pub(crate) use op::{Class, Op, Stage, Work};
pub(crate) use regions::Regions;
