//! What `--help` says after the flags.

pub const OVERVIEW: &str = "\
Examples:
  selvedge info                 What this machine offers
  selvedge pingpong --local     Latency between two processes here
  selvedge help pingpong        A command's flags and examples

Environment:
  SELVEDGE_PROVIDER chooses the provider. `selvedge info --env` lists the providers' variables.

Exit status:
  0 on success, 2 for a command line that can't be parsed, and 1 for any other failure.";

pub const INFO: &str = "\
Examples:
  selvedge info --list
  selvedge info -p tcp -t rdm -v
  selvedge info -c 'FI_RMA|FI_REMOTE_COMM' --json

The reason that a provider is unavailable goes to stderr.";

pub const DOCTOR: &str = "\
Examples:
  selvedge doctor            Check this host
  selvedge doctor --serve    On one host: print a command for the other, and wait
  selvedge doctor ADDRESS    Check this host, and each path to that endpoint
  selvedge doctor --json     A report to attach to a bug

The exit status is 1 if something must be mended.";

pub const PINGPONG: &str = "\
Examples:
  selvedge pingpong --local -c -S all --wait fd    Both sides here, with every byte checked
  selvedge pingpong -p tcp                         A server, which listens on every interface
  selvedge pingpong -p tcp HOST                    Its client

Both sides must give the same -p, -e, -m, -I, -S and -c. usec/xfer is half a round trip.";

pub const BW: &str = "\
Examples:
  selvedge bw --local -S 1m                        Bandwidth
  selvedge bw --local -S 8 -I 1000000 --batch 16   Message rate
  selvedge bw -p tcp --op write                    A server, which listens on every interface
  selvedge bw -p tcp --op write HOST               Its client

Both sides must give the same -p, -e, -m, -I, -S, -c and --op. Messages go in windows of 64.";

pub const CONFORM: &str = "\
Examples:
  selvedge conform -p shm
  selvedge conform -p tcp -e rdm --case readiness

Each case runs in processes of its own. The exit status is 1 if any fails.";

pub const COMPLETIONS: &str = "\
Examples:
  source <(selvedge completions bash)
  selvedge completions zsh > ~/.zfunc/_selvedge
  selvedge completions fish > ~/.config/fish/completions/selvedge.fish";
