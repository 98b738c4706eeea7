//! What `--help` says after the flags.

pub const OVERVIEW: &str = "\
Examples:
  selvedge info                 What this machine offers
  selvedge pingpong --local     Latency between two processes here
  selvedge run -n 4 ./program   A job of four ranks
  selvedge help pingpong        A command's flags and examples

Environment:
  SELVEDGE_PROVIDER chooses the provider. `selvedge info --env` lists the providers' variables.

Exit status:
  0 on success, 2 for a command line that can't be parsed, and 1 for any other failure.";

pub const RUN: &str = "\
Examples:
  selvedge run -n 4 ./program --its-flag       Four ranks here
  selvedge run -n 8 --hosts east,west ./program
  selvedge run --hosts hostfile ./program      A rank for each slot in the file
  selvedge run --hosts a,b --launcher 'docker exec -i' ./program

The program joins with selvedge::Job::join(). Other hosts need it, this folder and selvedge at the same paths.
When a rank fails the others are ended, and the exit status is that rank's.";

pub const TOP: &str = "\
Examples:
  selvedge top 4711                              A program, and every process below it
  selvedge top --once $(pgrep -of 'selvedge run')    Why is this job hung?

Only the program's own user, and root, can look.";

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
  selvedge pingpong                                A server
  selvedge pingpong -p tcp -I 10k HOST             Its client

The server takes the client's settings. usec/xfer is half a round trip.";

pub const BW: &str = "\
Examples:
  selvedge bw --local -S 1m                        Bandwidth
  selvedge bw --local -S 8 -I 1m --batch 16        Message rate
  selvedge bw -P 7000                              A server
  selvedge bw -p tcp --op write HOST:7000          Its client

The server takes the client's settings. Messages go in windows of 64.";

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
