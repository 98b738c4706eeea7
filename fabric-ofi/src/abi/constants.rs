bitflags::bitflags! {
    /// Capabilities, and the flags of calls and entries. Some bits mean one thing in each.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Flags: u64 {
        const MSG = 1 << 1;
        const RMA = 1 << 2;
        const TAGGED = 1 << 3;
        const ATOMIC = 1 << 4;
        const MULTICAST = 1 << 5;
        const READ = 1 << 8;
        const WRITE = 1 << 9;
        const RECV = 1 << 10;
        const SEND = 1 << 11;
        const REMOTE_READ = 1 << 12;
        const REMOTE_WRITE = 1 << 13;
        const MULTI_RECV = 1 << 16;
        const REMOTE_CQ_DATA = 1 << 17;
        const MORE = 1 << 18;
        const PEEK = 1 << 19;
        const TRIGGER = 1 << 20;
        const FENCE = 1 << 21;
        const COMPLETION = 1 << 24;
        const INJECT = 1 << 25;
        const INJECT_COMPLETE = 1 << 26;
        const TRANSMIT_COMPLETE = 1 << 27;
        const DELIVERY_COMPLETE = 1 << 28;
        const AFFINITY = 1 << 29;
        const COMMIT_COMPLETE = 1 << 30;
        const MATCH_COMPLETE = 1 << 31;
        const AV_USER_ID = 1 << 41;
        const SOURCE_ERR = 1 << 50;
        const LOCAL_COMM = 1 << 51;
        const REMOTE_COMM = 1 << 52;
        const NUMERICHOST = 1 << 55;
        const RMA_EVENT = 1 << 56;
        const SOURCE = 1 << 57;
        const DISCARD = 1 << 58;
        const SYNC_ERR = 1 << 58;
        const FETCH_ATOMIC = 1 << 58;
        const DIRECTED_RECV = 1 << 59;
        const CLAIM = 1 << 59;
        const SELECTIVE_COMPLETION = 1 << 59;
        const SYMMETRIC = 1 << 59;
        const COMPARE_ATOMIC = 1 << 59;
        const _ = !0;
    }

    /// Which operations keep their order. Each constant is `FI_ORDER_` and its name.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Order: u64 {
        const RAW = 1 << 1;
        const WAW = 1 << 4;
        const SAW = 1 << 7;
        const SAS = 1 << 8;
        const RMA_RAR = 1 << 32;
        const RMA_RAW = 1 << 33;
        const RMA_WAW = 1 << 35;
        const ATOMIC_RAR = 1 << 36;
        const ATOMIC_RAW = 1 << 37;
        const ATOMIC_WAR = 1 << 38;
        const ATOMIC_WAW = 1 << 39;
        const _ = !0;
    }

    /// The rules for regions. Each constant is `FI_MR_` and its name.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct MrMode: u32 {
        const BASIC = 1;
        const SCALABLE = 1 << 1;
        const VIRT_ADDR = 1 << 4;
        const ALLOCATED = 1 << 5;
        const PROV_KEY = 1 << 6;
        const _ = !0;
    }
}

impl Flags {
    /// In `getinfo`: a utility provider, such as rxm, is looking for one to stack itself on.
    pub const CORE_PROVIDER_ONLY: Self = Self::from_bits_retain(1 << 59);
}

enums! {
    Code {
        EAGAIN = libc::EAGAIN, EACCES = libc::EACCES, EADDRINUSE = libc::EADDRINUSE,
        EADDRNOTAVAIL = libc::EADDRNOTAVAIL,
        EBUSY = libc::EBUSY, ECANCELED = libc::ECANCELED, ECONNREFUSED = libc::ECONNREFUSED,
        EHOSTUNREACH = libc::EHOSTUNREACH, EINVAL = libc::EINVAL,
        EKEYREJECTED = libc::EKEYREJECTED, EMSGSIZE = libc::EMSGSIZE,
        ENODATA = libc::ENODATA, ENOMEM = libc::ENOMEM, ENOMSG = libc::ENOMSG,
        ENOPROTOOPT = libc::ENOPROTOOPT, ENOSYS = libc::ENOSYS, ENOTCONN = libc::ENOTCONN,
        EOPNOTSUPP = libc::EOPNOTSUPP, ETIMEDOUT = libc::ETIMEDOUT,
        EOTHER = 256, ETOOSMALL = 257, EOPBADSTATE = 258, EAVAIL = 259, EBADFLAGS = 260,
        ENOEQ = 261, EDOMAIN = 262, ENOCQ = 263, ETRUNC = 265, ENOKEY = 266, ENOAV = 267,
    }
    Class {
        CLASS_FABRIC = 1, CLASS_DOMAIN = 2, CLASS_EP = 3, CLASS_STX_CTX = 8, CLASS_PEP = 9,
        CLASS_AV = 11, CLASS_MR = 12, CLASS_EQ = 13, CLASS_CQ = 14, CLASS_CNTR = 15, CLASS_CONNREQ = 18,
    }
    Command {
        GETOPSFLAG = 2, SETOPSFLAG = 3, GETWAIT = 5, ENABLE = 6, BACKLOG = 7, GET_RAW_MR = 8,
        MAP_RAW_MR = 9, UNMAP_KEY = 10, GETWAITOBJ = 16,
    }
    AddressFormat {
        FORMAT_UNSPEC = 0, SOCKADDR = 1, SOCKADDR_IN = 2, SOCKADDR_IN6 = 3, ADDR_STR = 9,
        SOCKADDR_IP = 17,
    }
    EpType { EP_UNSPEC = 0, EP_MSG = 1, EP_DGRAM = 2, EP_RDM = 3 }
    Threading { THREAD_SAFE = 1 }
    Progress { PROGRESS_AUTO = 1, PROGRESS_MANUAL = 2 }
    ResourceManagement { RM_ENABLED = 2 }
    AvType { AV_UNSPEC = 0, AV_TABLE = 2 }
    WaitKind { WAIT_NONE = 0, WAIT_UNSPEC = 1, WAIT_FD = 3, WAIT_YIELD = 5 }
    CqFormat {
        CQ_FORMAT_UNSPEC = 0, CQ_FORMAT_CONTEXT = 1, CQ_FORMAT_MSG = 2, CQ_FORMAT_DATA = 3,
        CQ_FORMAT_TAGGED = 4,
    }
    CounterEvents { CNTR_EVENTS_COMP = 0 }
    EventType { CONNREQ = 1, CONNECTED = 2, SHUTDOWN = 3 }
    OptionLevel { OPT_ENDPOINT = 0 }
    OptionName {
        OPT_MIN_MULTI_RECV = 0, OPT_CM_DATA_SIZE = 1, OPT_MAX_MSG_SIZE = 12,
        OPT_MAX_TAGGED_SIZE = 13, OPT_MAX_RMA_SIZE = 14, OPT_MAX_ATOMIC_SIZE = 15,
        OPT_INJECT_MSG_SIZE = 16, OPT_INJECT_TAGGED_SIZE = 17, OPT_INJECT_RMA_SIZE = 18,
        OPT_INJECT_ATOMIC_SIZE = 19,
    }
    Datatype {
        INT8 = 0, UINT8 = 1, INT16 = 2, UINT16 = 3, INT32 = 4, UINT32 = 5, INT64 = 6, UINT64 = 7,
        FLOAT = 8, DOUBLE = 9,
    }
    Operation {
        MIN = 0, MAX = 1, SUM = 2, PROD = 3, LOR = 4, LAND = 5, BOR = 6, BAND = 7, LXOR = 8,
        BXOR = 9, ATOMIC_READ = 10, ATOMIC_WRITE = 11, CSWAP = 12, CSWAP_NE = 13, CSWAP_LE = 14,
        CSWAP_LT = 15, CSWAP_GE = 16, CSWAP_GT = 17, MSWAP = 18, DIFF = 19,
    }
}
