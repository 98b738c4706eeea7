//! Regions that peers reach by themselves, while their owner computes or is stopped.
//!
//! The owner lists its regions in a [table](table::Table), and gives each peer the memfd that holds the table and all of
//! its [`Memory::new`](selvedge_core::Memory::new). An initiator maps such a region, with the region's rights, and reaches any other
//! through the kernel. During each access it shows in its [seat](seat::Seat) which region it is in, so that closing one can wait for it.

mod initiator;
mod owner;
mod seat;
mod table;

pub(crate) use initiator::PeerRegions;
pub(crate) use owner::OwnRegions;
pub(crate) use seat::Seats;
