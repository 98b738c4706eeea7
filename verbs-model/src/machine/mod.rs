//! The cards and the kernel: one thread that owns every process's objects, and answers the library's calls.

mod cm;
mod memory;
mod pairs;
mod queues;
mod regions;
mod wire;

use std::collections::BTreeMap;
use std::io::PipeReader;
use std::rc::Rc;
use std::time::Instant;

use memory::Process;
use rustix::event::{Timespec, epoll};
use rustix::net::sockopt::socket_peercred;
use socket2::Socket;

use crate::Profile;
use crate::call::{self, Answer, Call, Errno, Handle};

const LISTENER: u64 = u64::MAX;
const END: u64 = u64::MAX - 1;

/// Objects by handle. No handle is used twice.
struct Table<T> {
    objects: BTreeMap<Handle, T>,
    next: Handle,
}

impl<T> Table<T> {
    fn starting_at(next: Handle) -> Self {
        Self { objects: BTreeMap::new(), next }
    }

    fn add(&mut self, object: T) -> Handle {
        self.objects.insert(self.next, object);
        self.next += 1;
        self.next - 1
    }

    fn get(&mut self, handle: Handle) -> Result<&mut T, Errno> {
        self.objects.get_mut(&handle).ok_or(libc::EINVAL)
    }

    fn remove(&mut self, handle: Handle) -> Result<T, Errno> {
        self.objects.remove(&handle).ok_or(libc::EINVAL)
    }

    fn those(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.objects
            .iter()
            .filter(|(_, object)| is_wanted(object))
            .map(|(handle, _)| *handle)
            .collect()
    }
}

struct File {
    socket: Socket,
    process: Rc<Process>,
    events: cm::Events,
}

struct State {
    profile: &'static Profile,
    files: Table<File>,
    regions: Table<regions::Region>,
    queues: Table<queues::Queue>,
    pairs: Table<pairs::Pair>,
    ids: Table<cm::Id>,
    /// The connection manager's last ephemeral port.
    last_port: u16,
    /// Pairs that have sends to carry out.
    busy: Vec<Handle>,
}

pub(crate) struct Machine {
    profile: &'static Profile,
    locked_memory: usize,
}

impl Machine {
    pub fn new(profile: &'static Profile, locked_memory: usize) -> Self {
        Self { profile, locked_memory }
    }

    /// Answers calls until `end` is readable.
    pub fn serve(self, listener: &Socket, end: &PipeReader) {
        let (mut state, mut events) = (State::new(self.profile), Vec::with_capacity(64));
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).expect("an fd is left");
        let watch = |fd: &dyn std::os::fd::AsFd, key| {
            epoll::add(&poller, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
                .expect("the fd is new")
        };
        watch(listener, LISTENER);
        watch(end, END);
        loop {
            let left =
                state.carry_out_sends().map(|at| at.saturating_duration_since(Instant::now()));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            let _ =
                epoll::wait(&poller, rustix::buffer::spare_capacity(&mut events), timeout.as_ref());
            // Ends come first, since a kernel frees a process's addresses before its parent hears of its death.
            events.sort_by_key(|event: &epoll::Event| {
                !{ event.flags }.contains(epoll::EventFlags::HUP)
            });
            for key in events.drain(..).map(|event| event.data.u64()) {
                match key {
                    END => return,
                    LISTENER => {
                        let (socket, _) = listener.accept().expect("an fd is left");
                        watch(&socket, state.files.next as u64);
                        state.add_file(socket, self.locked_memory);
                    }
                    // Another thread's fork may hold the socket open for a moment.
                    file => state
                        .answer(file as Handle)
                        .into_iter()
                        .for_each(|closed| _ = epoll::delete(&poller, closed)),
                }
            }
        }
    }
}

impl State {
    fn new(profile: &'static Profile) -> Self {
        Self {
            profile,
            files: Table::starting_at(0),
            regions: Table::starting_at(0x100),
            queues: Table::starting_at(0),
            pairs: Table::starting_at(profile.first_pair_number as Handle),
            ids: Table::starting_at(0),
            last_port: 0,
            busy: Vec::new(),
        }
    }

    fn add_file(&mut self, socket: Socket, locked_memory: usize) {
        let pid = socket_peercred(&socket).expect("it is a Unix socket").pid.as_raw_nonzero().get();
        let known = self
            .files
            .objects
            .values()
            .map(|file| &file.process)
            .find(|process| process.pid == pid);
        let process = known.cloned().unwrap_or_else(|| Process::new(pid, locked_memory));
        self.files.add(File { socket, process, events: Default::default() });
    }

    /// Answers a file's call. If the file has closed instead, returns its socket.
    fn answer(&mut self, file: Handle) -> Option<Socket> {
        // SAFETY: the library sends only calls.
        #[allow(unsafe_code)]
        let call = unsafe { call::receive(&self.files.get(file).ok()?.socket) };
        let Some(call) = call else { return self.close(file) };
        let answer = self.obey(file, call);
        self.carry_out_sends();
        call::send(&self.files.get(file).ok()?.socket, answer);
        None
    }

    fn close(&mut self, file: Handle) -> Option<Socket> {
        self.pairs
            .those(|pair| pair.file == file)
            .into_iter()
            .for_each(|pair| _ = self.destroy_pair(pair));
        self.ids.those(|id| id.file == file).into_iter().for_each(|id| self.destroy_id(id));
        self.regions.objects.retain(|_, region| region.file != file);
        self.queues.objects.retain(|_, queue| queue.file != file);
        self.files.remove(file).ok().map(|file| file.socket)
    }

    fn obey(&mut self, line: Handle, call: Call) -> Answer {
        let caller = self.files.get(line)?.process.clone();
        match call {
            Call::OpenFile => Ok(line),
            Call::Register { file, start, len, known_as, access } => {
                self.register(caller, file, start..start + len, known_as, access)
            }
            Call::Deregister(key) => self.regions.remove(key).map(|_| 0),
            Call::CreateQueue { file, entries, ring, slots, channel } => {
                self.create_queue(caller, file, entries, (ring, slots), channel)
            }
            Call::Notify(queue) => {
                self.queues.get(queue).map(|queue| queue.is_armed = true).map(|()| 0)
            }
            Call::DestroyQueue(queue)
                if self.pairs.objects.values().any(|pair| pair.queue == queue) =>
            {
                Err(libc::EBUSY)
            }
            Call::DestroyQueue(queue) => self.queues.remove(queue).map(|_| 0),
            Call::CreatePair { file, card, queue, attributes } => {
                self.create_pair(caller.read(attributes)?, caller, file, card, queue)
            }
            Call::ModifyPair { pair, attributes, mask } => {
                self.modify_pair(pair, &caller.read(attributes)?, mask).map(|()| 0)
            }
            Call::PostSends { pair, first } => self.post_sends(pair, first).map(|()| 0),
            Call::PostReceives { pair, first } => self.post_receives(pair, first).map(|()| 0),
            Call::DestroyPair(pair) => self.destroy_pair(pair).map(|()| 0),
            Call::CreateId { file, own, space } => Ok(self.ids.add(cm::Id::new(file, own, space))),
            Call::Id(id, call) => self.obey_id(&caller, id, call),
            Call::NextEvent { file, event, spare } => {
                self.next_event(file, spare).and_then(|next| caller.write(event, &next)).map(|()| 0)
            }
        }
    }
}
