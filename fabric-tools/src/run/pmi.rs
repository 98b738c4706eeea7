//! As much of version 1 of the PMI wire protocol as `Job::join` uses.

use std::collections::HashMap;

use super::hosts::Share;

pub struct PmiServer {
    /// For each host: its number, 1, and how many ranks it has.
    mapping: String,
    names: HashMap<String, String>,
}

impl PmiServer {
    pub fn new(shares: &[Share]) -> Self {
        // A line has little room, and a rank asks only whether there is a second host.
        let blocks = shares
            .iter()
            .take(2)
            .enumerate()
            .map(|(host, share)| format!(",({host},1,{})", share.ranks.len()));
        Self { mapping: format!("(vector{})", String::from_iter(blocks)), names: HashMap::new() }
    }

    pub fn answer(&mut self, request: &str) -> String {
        let words = HashMap::<&str, &str>::from_iter(
            request.split_whitespace().filter_map(|word| word.split_once('=')),
        );
        let word = |key: &str| words.get(key).copied().unwrap_or_default();
        match word("cmd") {
            "init" if word("pmi_version") == "1" => {
                "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0".to_owned()
            }
            "get_my_kvsname" => "cmd=my_kvsname kvsname=job".to_owned(),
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
