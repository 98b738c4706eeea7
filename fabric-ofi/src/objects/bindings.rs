//! The objects that are bound to an endpoint, and the options that they come to.

use std::sync::Arc;

use parking_lot::MutexGuard;
use selvedge::{Address, Counted, EndpointOptions, EndpointType};

use super::{
    CompletionQueue, Counter, Domain, Endpoint, EventQueue, Shared, SharedTransmit, Vector,
};
use crate::abi::Flags;
use crate::calls::Object;
use crate::code::{Code, Result, require};

const COUNTED: [(Flags, Counted); 6] = [
    (Flags::SEND, Counted::Sends),
    (Flags::RECV, Counted::Receives),
    (Flags::READ, Counted::Reads),
    (Flags::WRITE, Counted::Writes),
    (Flags::REMOTE_READ, Counted::RemoteReads),
    (Flags::REMOTE_WRITE, Counted::RemoteWrites),
];

/// Where one direction's operations complete.
#[derive(Clone)]
pub(super) struct BoundQueue {
    pub queue: Shared<CompletionQueue>,
    pub is_selective: bool,
}

#[derive(Clone, Default)]
pub(super) struct Bindings {
    pub sends: Option<BoundQueue>,
    pub receives: Option<BoundQueue>,
    pub vector: Option<Shared<Vector>>,
    pub events: Option<Shared<EventQueue>>,
    pub counters: Vec<(Counted, Shared<Counter>)>,
    pub shared_receives: Option<Shared<Endpoint>>,
    pub address: Option<Address>,
    /// Keeps the address until the endpoint is enabled. Nothing drives its domain, so it takes no message.
    pub holder: Option<Arc<dyn selvedge::Endpoint>>,
}

fn fill<T>(slot: &mut Option<T>, value: T) -> Result<()> {
    require(slot.is_none(), Code::EINVAL, "the endpoint has one of those bound already")?;
    *slot = Some(value);
    Ok(())
}

impl Endpoint {
    /// Locks the bindings. `owner` is the domain of the object being bound.
    fn bindings_for(&self, owner: &Shared<Domain>) -> Result<MutexGuard<'_, Bindings>> {
        require(
            Arc::ptr_eq(owner, &self.domain),
            Code::EDOMAIN,
            "the object belongs to another domain",
        )?;
        Ok(self.bindings.lock())
    }

    /// Changes what it will be enabled with.
    pub(super) fn set_up(
        &self,
        owner: &Shared<Domain>,
        change: impl FnOnce(&mut Bindings) -> Result<()>,
    ) -> Result<()> {
        let mut bindings = self.bindings_for(owner)?;
        require(self.active.get().is_none(), Code::EOPBADSTATE, "the endpoint is enabled already")?;
        change(&mut bindings)
    }

    pub fn bind_queue(&self, queue: Shared<CompletionQueue>, flags: Flags) -> Result<()> {
        let sides = flags - Flags::SELECTIVE_COMPLETION;
        let is_valid = !sides.is_empty() && (Flags::SEND | Flags::RECV).contains(sides);
        require(is_valid, Code::EBADFLAGS, "a CQ is bound for FI_TRANSMIT, FI_RECV or both")?;
        if let Some(context) = &self.shared_receive {
            return self.bindings_for(&queue.domain).map(|_| context.report_to(&queue));
        }
        let outlet =
            BoundQueue { queue, is_selective: flags.contains(Flags::SELECTIVE_COMPLETION) };
        self.set_up(&outlet.queue.domain, |Bindings { sends, receives, .. }| {
            let chosen = [(Flags::SEND, sends), (Flags::RECV, receives)]
                .into_iter()
                .filter(|(side, _)| sides.contains(*side));
            chosen.map(|(_, slot)| slot).try_for_each(|slot| fill(slot, outlet.clone()))
        })
    }

    /// Sandia OpenSHMEM binds its counters, and a transmit context, to an endpoint that is enabled already.
    pub fn bind_counter(&self, counter: Shared<Counter>, flags: Flags) -> Result<()> {
        let known: Flags = COUNTED.into_iter().map(|(flag, _)| flag).collect();
        require(known.contains(flags), Code::EBADFLAGS, "a counter can't count that")?;
        let mut bindings = self.bindings_for(&counter.domain)?;
        for (_, class) in COUNTED.into_iter().filter(|(flag, _)| flags.contains(*flag)) {
            if let Some(active) = self.active.get() {
                active.inner.count_outgoing(class, &*counter.inner)?;
            }
            bindings.counters.push((class, counter.clone()));
        }
        Ok(())
    }

    pub fn bind_vector(&self, vector: Shared<Vector>) -> Result<()> {
        self.set_up(&vector.domain, |bindings| fill(&mut bindings.vector, vector.clone()))
    }

    pub fn bind_events(&self, events: Shared<EventQueue>) -> Result<()> {
        require(
            Arc::ptr_eq(&events.fabric, &self.domain.fabric),
            Code::EINVAL,
            "the EQ belongs to another fabric",
        )?;
        self.set_up(&self.domain, |bindings| fill(&mut bindings.events, events))
    }

    pub fn bind_receives(&self, context: Shared<Self>) -> Result<()> {
        let fits = context.shared_receive.is_some() && self.kind == EndpointType::Msg;
        require(fits, Code::EINVAL, "only a shared receive context is bound so, and to FI_EP_MSG")?;
        self.set_up(&context.domain, |bindings| {
            fill(&mut bindings.shared_receives, context.clone())
        })
    }

    pub fn bind_transmit(&self, context: &SharedTransmit) -> Result<()> {
        self.bindings_for(&context.domain).map(drop)
    }
}

impl Object<Endpoint> {
    pub(super) fn options(&self, bindings: &Bindings) -> Result<EndpointOptions> {
        // A direction with no queue refuses its posts, so it may as well borrow the other's.
        let (sends, receives) = (bindings.sends.as_ref(), bindings.receives.as_ref());
        let (sends, receives) = sends.or(receives).zip(receives.or(sends)).ok_or(Code::ENOCQ)?;
        let mut options = EndpointOptions::new(&sends.queue.inner)
            .recv_queue(&receives.queue.inner)
            .endpoint_type(self.kind)
            // Sends lie in the program's memory, and pin none of ours.
            .peer_bytes(usize::MAX)
            .context(self.fid() as u64);
        (options.fails_strangers, options.stands_by) = (self.fails_strangers, true);
        if let Some(holder) = &bindings.shared_receives {
            require(
                !receives.is_selective,
                Code::EINVAL,
                "shared receives all make entries, so their CQ can't be selective",
            )?;
            options.shared_receives = Some(holder.active()?.inner.clone());
            holder.shared_receive.iter().for_each(|context| context.report_to(&receives.queue));
        }
        options.counters.extend(
            bindings.counters.iter().map(|(class, counter)| (*class, counter.inner.clone())),
        );
        Ok(match self.kind {
            EndpointType::Msg => {
                options.events(bindings.events.as_ref().ok_or(Code::ENOEQ)?.inner()?)
            }
            _ => options.peers(&bindings.vector.as_ref().ok_or(Code::ENOAV)?.inner),
        })
    }
}
