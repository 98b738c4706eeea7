//! As much of version 1 of the PMI wire protocol as `Job::join` uses.

use std::collections::HashMap;

use super::hosts::Share;

pub struct PmiServer {
    /// For each host: its number, 1, and how many ranks it has.
    mapping: String,
    names: HashMap<String, String>,
    /// How many programs each rank has begun. Those that it runs one after another are jobs of their own.
    begun: HashMap<usize, usize>,
}

impl PmiServer {
    pub fn new(shares: &[Share]) -> Self {
        // A line has little room, and a rank asks only whether there is a second host.
        let blocks = shares
            .iter()
            .take(2)
            .enumerate()
            .map(|(host, share)| format!(",({host},1,{})", share.ranks.len()));
        Self {
            mapping: format!("(vector{})", String::from_iter(blocks)),
            names: HashMap::new(),
            begun: HashMap::new(),
        }
    }

    pub fn answer(&mut self, rank: usize, request: &str) -> String {
        let words = HashMap::<&str, &str>::from_iter(
            request.split_whitespace().filter_map(|word| word.split_once('=')),
        );
        let word = |key: &str| words.get(key).copied().unwrap_or_default();
        let begun = self.begun.entry(rank).or_default();
        match word("cmd") {
            "init" if word("pmi_version") == "1" => {
                *begun += 1;
                "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0".to_owned()
            }
            "get_my_kvsname" => format!("cmd=my_kvsname kvsname=job{begun}"),
            "get" if word("key") == "PMI_process_mapping" => {
                format!("cmd=get_result rc=0 value={}", self.mapping)
            }
            "publish_name" => {
                self.names.insert(word("service").to_owned(), word("port").to_owned());
                "cmd=publish_result info=ok".to_owned()
            }
            "lookup_name" => match self.names.get(word("service")) {
                Some(port) => format!("cmd=lookup_result info=ok port={port}"),
                None => "cmd=lookup_result info=fail".to_owned(),
            },
            "finalize" => "cmd=finalize_ack".to_owned(),
            _ => "cmd=error rc=-1 msg=selvedge_run_serves_only_selvedge_programs".to_owned(),
        }
    }
}

#[test]
fn the_programs_that_a_rank_runs_in_turn_have_stores_of_their_own() {
    let mut server = PmiServer::new(&[]);
    let mut begin = |rank| {
        server.answer(rank, "cmd=init pmi_version=1");
        server.answer(rank, "cmd=get_my_kvsname")
    };
    let [first, second, also_first] = [0, 0, 1].map(&mut begin);
    assert!(first == also_first && first != second);
}
