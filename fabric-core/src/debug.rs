//! `Debug` for the handles, so that a program's own types can derive it.

use std::fmt::{Debug, Formatter, Result};

use crate::{
    AddressVector, CompletionQueue, Counter, Domain, Endpoint, EventQueue, Listener, Provider,
};

macro_rules! shown_by {
    ($($handle:ident.$method:ident),*) => {$(
        impl Debug for dyn $handle + '_ {
            fn fmt(&self, f: &mut Formatter<'_>) -> Result {
                f.debug_tuple(stringify!($handle)).field(&self.$method()).finish()
            }
        }
    )*};
}

shown_by!(
    AddressVector.id,
    CompletionQueue.id,
    Counter.id,
    Domain.info,
    Endpoint.address,
    EventQueue.id,
    Listener.address,
    Provider.name
);
