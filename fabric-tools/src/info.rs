//! `selvedge info`

use std::collections::HashSet;
use std::io::{Write, stdout};

use anyhow::Result;
use selvedge::{Candidate, Capabilities, EndpointType, Error, Setting};
use serde_json::{Value, json};

use crate::selection::Selection;
use crate::stderr::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The endpoint type: rdm, msg or dgram, or libfabric's FI_EP_ names
    #[arg(short = 't', long = "ep-type", alias = "ep_type", value_name = "TYPE")]
    endpoint_type: Option<EndpointType>,
    /// Capabilities to require, such as 'FI_MSG|FI_RMA'
    #[arg(short, long)]
    caps: Option<Capabilities>,
    /// List only the providers' names and versions
    #[arg(short, long)]
    list: bool,
    /// Show capabilities and limits too
    #[arg(short, long)]
    verbose: bool,
    /// List the environment variables
    #[arg(short, long, conflicts_with = "list")]
    env: bool,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let hints =
        args.selection.hints(args.endpoint_type)?.capabilities(args.caps.unwrap_or_default());
    let is_wanted =
        |name: &str| hints.provider_name().is_none_or(|wanted| wanted.eq_ignore_ascii_case(name));
    let mut out = stdout().lock();
    let mut show = |object: Value, text: String| {
        writeln!(out, "{}", if args.json { object.to_string() } else { text })
    };
    if args.env {
        let providers = selvedge::providers();
        // The two verbs providers have the same ones.
        let mut seen = HashSet::new();
        let own = providers
            .iter()
            .filter(|provider| is_wanted(provider.name()))
            .flat_map(|provider| provider.settings())
            .filter(|setting| seen.insert(setting.name));
        for Setting { name, kind, help, .. } in
            [&selvedge::PROVIDER_SETTING].into_iter().chain(&selvedge::Job::SETTINGS).chain(own)
        {
            show(
                json!({ "name": name, "type": kind, "help": help }),
                format!("# {name}: {kind}\n# {help}\n"),
            )?;
        }
        return Ok(());
    }
    let mut found = selvedge::discover(&hints);
    found.mismatches.retain(|mismatch| is_wanted(&mismatch.provider));
    if found.candidates.is_empty() {
        return Err(Error::NoProvider(found.mismatches).into());
    }
    if args.list {
        found.candidates.dedup_by_key(|candidate| candidate.info.provider.clone());
    }
    for candidate in &found.candidates {
        let (name, version) = (&candidate.info.provider, candidate.provider.version());
        if args.list {
            show(
                json!({ "provider": name, "version": version }),
                format!("{name}:\n    version: {version}"),
            )?;
        } else {
            show(offer_json(candidate), offer_text(candidate, args.verbose))?;
        }
    }
    for mismatch in &found.mismatches {
        say(format_args!("unavailable: {mismatch}"));
    }
    Ok(())
}

fn capability_names(candidate: &Candidate) -> Vec<String> {
    candidate.info.capabilities.iter_names().map(|(name, _)| format!("FI_{name}")).collect()
}

fn limits(Candidate { info, .. }: &Candidate) -> [(&'static str, usize); 5] {
    [
        ("max_msg_size", info.limits.max_message),
        ("inject_size", info.limits.max_inject),
        ("eager_size", info.limits.max_eager),
        ("atomic_size", info.limits.max_atomic),
        ("cm_data_size", info.limits.max_private_data),
    ]
}

fn offer_json(candidate: &Candidate) -> Value {
    let info = &candidate.info;
    let mut object = json!({
        "provider": info.provider,
        "fabric": info.fabric,
        "domain": info.domain,
        "version": candidate.provider.version(),
        "endpoint_type": info.endpoint_type.name(),
        "caps": capability_names(candidate),
    });
    limits(candidate).into_iter().for_each(|(name, value)| object[name] = value.into());
    object
}

fn offer_text(candidate: &Candidate, verbose: bool) -> String {
    let info = &candidate.info;
    let mut lines = vec![
        format!("provider: {}", info.provider),
        format!("fabric: {}", info.fabric),
        format!("domain: {}", info.domain),
        format!("version: {}", candidate.provider.version()),
        format!("type: FI_EP_{}", info.endpoint_type.name().to_uppercase()),
        format!("protocol: selvedge-{}", info.provider),
    ];
    if verbose {
        lines.push(format!("caps: [ {} ]", capability_names(candidate).join(", ")));
        lines.extend(limits(candidate).map(|(name, value)| format!("{name}: {value}")));
    }
    lines.join("\n    ")
}
