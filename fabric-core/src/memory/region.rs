use std::fmt;
use std::ops::Deref;

use crate::{Memory, Token};

/// Registered [`Memory`]. Dropping it deregisters: no peer touches the memory afterwards.
pub struct Region {
    _registration: Box<dyn Send + Sync>,
    memory: Memory,
    token: Token,
}

impl Region {
    /// A region that stays registered until `registration` is dropped.
    #[doc(hidden)]
    pub fn new(memory: Memory, token: Token, registration: impl Send + Sync + 'static) -> Self {
        Self { _registration: Box::new(registration), memory, token }
    }

    /// What a peer needs to reach it.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Deregisters, and keeps the memory.
    pub fn deregister(self) -> Memory {
        self.memory
    }
}

impl Deref for Region {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.token).finish()
    }
}
