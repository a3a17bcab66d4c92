//! `rankwise doctor`.

use std::process::ExitCode;

use rankwise::{Backend, Failure};
use rankwise_rendezvous::Place;

pub(crate) fn main() -> Result<ExitCode, Failure> {
    println!("rankwise {}", env!("CARGO_PKG_VERSION"));
    let place = Place::detect();
    match &place {
        Ok(place) => println!("launcher  {}: rank {} of {}", place.launcher, place.rank, place.size),
        Err(error) => println!("launcher  unusable: {error}"),
    }
    println!("cores     {}", std::thread::available_parallelism()?);
    for &backend in Backend::ALL {
        match rankwise::probe(backend) {
            Ok(found) => println!("{backend:9} usable: {found}"),
            Err(error) => println!(
                "{backend:9} unusable: {}",
                error.to_string().trim_start_matches("setup: ").replace('\n', "\n          ")
            ),
        }
    }
    let choice = rankwise::foresee();
    match &choice {
        Ok(Some(backend)) => println!("init      takes {backend}"),
        Ok(None) => println!("init      takes shm on one host, and gloo across hosts"),
        Err(fault) => println!("no job can start: {fault}"),
    }
    let settings = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    for (name, value) in settings.filter(|(name, _)| {
        ["RANKWISE_", "NCCL_", "GLOO_", "MASTER_"].iter().any(|prefix| name.starts_with(prefix))
    }) {
        // Whoever knows the job's name can join it.
        println!(
            "set       {name}={}",
            if name == "RANKWISE_JOB" { "...".into() } else { format!("{value:?}") }
        );
    }
    Ok(if place.is_ok() && choice.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
