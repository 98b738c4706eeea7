//! What the launchers tell a process through its environment.

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::str::FromStr;

use selvedge_core::{Address, Error, Result, Setting};

pub(super) const MASTER_PORT: Setting = Setting::new(
    "SELVEDGE_MASTER_PORT",
    "Integer",
    "The port of MASTER_ADDR at which ranks meet (default: the one after MASTER_PORT, or 29501)",
);
/// torchrun's default. It keeps that port for itself.
const TORCH_PORT: u16 = 29500;

/// The variables that give a rank, the number of ranks, and how many of those are on this host.
const RANK_VARIABLES: [[&str; 3]; 4] = [
    // torchrun may itself have been started by one of the others.
    ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"],
];

#[derive(Debug, PartialEq)]
pub(super) struct Launch {
    pub rank: usize,
    pub size: usize,
    pub meeting: Meeting,
}

/// How the ranks find rank 0.
#[derive(Debug, PartialEq)]
pub(super) enum Meeting {
    Alone,
    /// By asking the launcher, on this socket.
    Pmi(RawFd),
    /// At `address`, for which rank 0 binds `bound`.
    Master {
        address: Address,
        bound: Address,
        spans_hosts: bool,
    },
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn number<N: FromStr>(&self, name: &str) -> Result<Option<N>> {
        let refuse = |text: &str| {
            Error::invalid(format!("{name} is {text:?}, which is no number that it can have"))
        };
        self.text(name).map(|text| text.parse().map_err(|_| refuse(&text))).transpose()
    }

    fn master(&self, host: &str, is_on_one_host: bool) -> Result<Meeting> {
        let after_torch = self
            .number("MASTER_PORT")?
            .unwrap_or(TORCH_PORT)
            .checked_add(1)
            .unwrap_or(u16::MAX - 1);
        let port = self.number(MASTER_PORT.name)?.unwrap_or(after_torch);
        let host = host.trim_matches(['[', ']']).to_lowercase();
        let ip = host.parse::<IpAddr>().ok();
        // A host's own name may resolve to loopback there, so that proves nothing.
        let spans_hosts =
            !(is_on_one_host || host == "localhost" || ip.is_some_and(|ip| ip.is_loopback()));
        let (called, bound) = match ip {
            _ if !spans_hosts => ("127.0.0.1".to_owned(), "127.0.0.1"),
            Some(IpAddr::V6(ip)) => (format!("[{ip}]"), "[::]"),
            _ => (host, "0.0.0.0"),
        };
        let at = |host: &str| Address::new("auto", format_args!("{host}:{port}"));
        Ok(Meeting::Master { address: at(&called)?, bound: at(bound)?, spans_hosts })
    }
}

impl Launch {
    pub fn of(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variables = Variables(variable);
        let Some([rank_name, size_name, local_name]) =
            RANK_VARIABLES.into_iter().find(|[_, size, _]| variables.text(size).is_some())
        else {
            return match ["RANK", "PMI_PORT"]
                .into_iter()
                .find(|name| variables.text(name).is_some())
            {
                Some(name) => Err(Error::invalid(format!(
                    "{name} is set, but neither WORLD_SIZE nor PMI_SIZE says how many ranks there are"
                ))),
                None => Ok(Self { rank: 0, size: 1, meeting: Meeting::Alone }),
            };
        };
        let (rank, size): (usize, usize) =
            match (variables.number(rank_name)?, variables.number(size_name)?) {
                (Some(rank), Some(size)) if rank < size => (rank, size),
                _ => {
                    return Err(Error::invalid(format!(
                        "{rank_name} must be set, and be less than {size_name}"
                    )));
                }
            };
        let pmi = variables.number("PMI_FD")?.filter(|_| rank_name == "PMI_RANK");
        let meeting = match (pmi, variables.text("MASTER_ADDR")) {
            _ if size == 1 => Meeting::Alone,
            (Some(fd), _) => Meeting::Pmi(fd),
            (None, Some(host)) => {
                variables.master(&host, variables.text(local_name) == Some(size.to_string()))?
            }
            (None, None) => {
                return Err(Error::invalid(format!(
                    "{size_name} says that there are {size} ranks, but not where they meet; set MASTER_ADDR to the host of rank 0, \
                     or launch with selvedge run, MPICH's mpiexec or srun --mpi=pmi2"
                )));
            }
        };
        Ok(Self { rank, size, meeting })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(settings: &str) -> Result<Launch> {
        let settings =
            Vec::from_iter(settings.split(';').filter_map(|setting| setting.split_once('=')));
        Launch::of(|name| {
            settings.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn each_launcher_is_known_by_its_variables() {
        let at = |address: &str, bound: &str, spans_hosts| Meeting::Master {
            address: format!("auto://{address}").parse().unwrap(),
            bound: format!("auto://{bound}").parse().unwrap(),
            spans_hosts,
        };
        let here = || at("127.0.0.1:29501", "127.0.0.1:29501", false);
        for (settings, meeting) in [
            (
                "PMI_RANK=1;PMI_SIZE=4;PMI_FD=9;SLURM_PROCID=0;SLURM_STEP_NUM_TASKS=2",
                Meeting::Pmi(9),
            ),
            (
                "RANK= 1\r;WORLD_SIZE=4\r;MASTER_ADDR=LocalHost\r;PMI_FD=9;PMI_RANK=0;PMI_SIZE=2",
                here(),
            ),
            ("RANK=1;WORLD_SIZE=4;LOCAL_WORLD_SIZE=4;MASTER_ADDR=node", here()),
            ("RANK=1;WORLD_SIZE=4;MASTER_ADDR=Node;MASTER_PORT=7", at("node:8", "0.0.0.0:8", true)),
            (
                "SLURM_PROCID=1;SLURM_STEP_NUM_TASKS=4;MASTER_ADDR=2001:db8::1;SELVEDGE_MASTER_PORT=9",
                at("[2001:db8::1]:9", "[::]:9", true),
            ),
        ] {
            assert_eq!(launch(settings), Ok(Launch { rank: 1, size: 4, meeting }));
        }
        // A batch script is no step.
        assert_eq!(launch("SLURM_PROCID=0;SLURM_NTASKS=4").unwrap().meeting, Meeting::Alone);
    }

    #[test]
    fn ranks_that_could_not_meet_are_not_taken_for_jobs_of_one() {
        for (settings, naming) in [
            ("OMPI_COMM_WORLD_RANK=0;OMPI_COMM_WORLD_SIZE=2", "set MASTER_ADDR"),
            ("SLURM_PROCID=0;SLURM_STEP_NUM_TASKS=2", "--mpi=pmi2"),
            ("RANK=1", "WORLD_SIZE"),
            ("WORLD_SIZE=2", "RANK must be set"),
            ("RANK=2;WORLD_SIZE=2", "less than WORLD_SIZE"),
            ("RANK=one;WORLD_SIZE=2", "RANK is \"one\""),
        ] {
            let error = launch(settings).unwrap_err().to_string();
            assert!(error.contains(naming), "{error}");
        }
    }
}
