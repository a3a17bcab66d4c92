//! The meeting, with a thread for each rank.
#![cfg(target_os = "linux")]

use std::collections::HashMap;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use rankwise_core::Result;
use rankwise_rendezvous::{Launcher, Lobby, MemoryStore, Place, Roster, Store, meet, wire};
use rstest::rstest;

/// For jobs that may end in a time-out.
const BRIEF: Duration = Duration::from_secs(3);
const PATIENT: Duration = Duration::from_secs(30);

fn place(variables: &str) -> Result<Place> {
    let variables: HashMap<_, _> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
    Place::from_variables(&|name| variables.get(name).map(ToString::to_string))
}

/// A port that no other test gets, below those that the kernel hands out.
fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let mut ports = std::iter::repeat_with(|| {
        10_000 + (std::process::id() % 300) as u16 * 30 + TAKEN.fetch_add(1, Relaxed)
    });
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// Starts the ranks in the order given, each with its variables and its backend.
fn job(port: u16, timeout: Duration, ranks: &[(&str, &str)]) -> Vec<Result<Roster>> {
    let start = |&(variables, backend): &(&str, &str)| {
        let (place, backend) = (
            place(&format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={port} {variables}")).unwrap(),
            backend.to_owned(),
        );
        std::thread::sleep(Duration::from_millis(20));
        std::thread::spawn(move || meet(&place, &backend, timeout))
    };
    ranks.iter().map(start).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
}

#[rstest]
#[case("", Launcher::None, 0, 1)]
#[case("SLURM_PROCID=0 SLURM_NTASKS=8", Launcher::None, 0, 1)]
#[case("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NODELIST=n[1-2] PMI_RANK=5", Launcher::Slurm, 5, 8)]
#[case(
    "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none",
    Launcher::Torchrun,
    3,
    4
)]
#[case("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2", Launcher::OpenMpi, 1, 2)]
#[case("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", Launcher::Mpich, 1, 2)]
fn the_innermost_launcher_counts(
    #[case] variables: &str,
    #[case] launcher: Launcher,
    #[case] rank: usize,
    #[case] size: usize,
) {
    let place = place(variables).unwrap();
    assert_eq!((place.launcher, place.rank, place.size), (launcher, rank, size));
}

#[rstest]
#[case("RANK=one WORLD_SIZE=2", "RANK is \"one\"")]
#[case("RANK=2 WORLD_SIZE=2", "RANK is \"2\", but must be a whole number from 0 to 1")]
#[case("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\"")]
#[case("PMI_PORT=host:1 PMI_ID=1", "-pmi-port")]
#[case("RANK=0", "WORLD_SIZE is not set")]
#[case("WORLD_SIZE=2", "RANK is not set")]
#[case("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set")]
#[case("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=70000", "MASTER_PORT is \"70000\"")]
fn a_malformed_variable_is_named(#[case] variables: &str, #[case] cause: &str) {
    let error = place(variables).err().unwrap().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn ranks_start_in_any_order_twice_on_one_port_and_open_no_port_of_their_own() {
    let port = free_port();
    let secrets = [0; 2].map(|_| {
        let rosters = job(
            port,
            PATIENT,
            &[("RANK=2 WORLD_SIZE=3", "shm"), ("RANK=0 WORLD_SIZE=3", "shm"), ("RANK=1 WORLD_SIZE=3", "shm")],
        );
        let rosters: Vec<_> = rosters.into_iter().map(Result::unwrap).collect();
        assert!(rosters.iter().all(|roster| roster.secret == rosters[0].secret && roster.hosts == [0; 3]));
        assert!(rosters[0].contacts.iter().all(|contact| contact.tcp.is_none()));
        rosters[0].secret
    });
    assert_ne!(secrets[0], secrets[1]);
}

#[rstest]
#[case(&[("RANK=0 WORLD_SIZE=5", "shm"), ("RANK=2 WORLD_SIZE=5", "shm")], "ranks 1, 3-4 did not come")]
#[case(&[("RANK=1 WORLD_SIZE=2", "shm")], "rank 0 did not come")]
#[case(&[("RANK=0 WORLD_SIZE=3", "shm"), ("RANK=1 WORLD_SIZE=3", "shm"), ("RANK=1 WORLD_SIZE=3", "shm")], "rank 1 is repeated")]
#[case(&[("RANK=0 WORLD_SIZE=2", "shm"), ("RANK=1 WORLD_SIZE=3", "shm")], "rank 0 has 2, and rank 1 has 3")]
#[case(&[("RANK=1 WORLD_SIZE=2", "nccl"), ("RANK=0 WORLD_SIZE=2", "shm")], "rank 0 has shm, and rank 1 has nccl")]
fn every_rank_hears_why_the_job_cannot_start(#[case] ranks: &[(&str, &str)], #[case] cause: &str) {
    for outcome in job(free_port(), BRIEF, ranks) {
        let error = outcome.err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_port_in_use_and_a_second_rank_0_are_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let errors = |port, ranks| {
        job(port, BRIEF, ranks)
            .into_iter()
            .map(|outcome| outcome.err().unwrap().to_string())
            .collect::<String>()
    };
    assert!(
        errors(holder.local_addr().unwrap().port(), &[("RANK=0 WORLD_SIZE=2", "shm")]).contains("in use")
    );
    assert!(errors(free_port(), &[("RANK=0 WORLD_SIZE=2", "shm"); 2]).contains("rank 0 is repeated"));
}

/// The job's name, which rank 0 publishes once it listens.
fn invitation(store: &MemoryStore) -> String {
    let published = (0..3000).find_map(|_| {
        std::thread::sleep(Duration::from_millis(10));
        store.get("rankwise/invitation/").unwrap()
    });
    wire::decode(&published.unwrap()).unwrap()
}

fn through(store: &Arc<MemoryStore>, rank: usize) -> std::thread::JoinHandle<Result<Roster>> {
    let place = Place::with_store(rank, 2, store.clone()).unwrap();
    std::thread::spawn(move || meet(&place, "shm", PATIENT))
}

#[test]
fn a_restarted_job_is_not_misled_by_what_its_store_holds() {
    let store = Arc::new(MemoryStore::default());
    for _ in 0..3 {
        let guest = through(&store, 1);
        std::thread::sleep(Duration::from_millis(30));
        assert_eq!(through(&store, 0).join().unwrap().unwrap().secret, guest.join().unwrap().unwrap().secret);
    }
}

#[test]
fn another_protocol_version_is_named() {
    use std::hash::BuildHasher;
    let store = Arc::new(MemoryStore::default());
    let (host, job) = (through(&store, 0), invitation(&store));
    let name = format!(
        "rankwise-{}-{:x}",
        rustix::process::geteuid().as_raw(),
        rustc_hash::FxBuildHasher.hash_one(&job)
    );
    let mut socket = std::os::unix::net::UnixStream::connect_addr(
        &std::os::unix::net::SocketAddr::from_abstract_name(name).unwrap(),
    )
    .unwrap();
    let hello = wire::encode(&(*b"rankwise", 200u8, job));
    socket.write_all(&[&(hello.len() as u32).to_le_bytes(), &hello[..]].concat()).unwrap();
    assert!(
        host.join()
            .unwrap()
            .err()
            .unwrap()
            .to_string()
            .contains("protocol version: rank 0 has 1, and another has 200")
    );
}

#[test]
fn stray_and_oversized_bytes_at_a_port_do_no_harm() {
    use rankwise_rendezvous::{Hub, HubEvent};
    let mut hub = Hub::new().unwrap();
    let address = hub.listen_on_tcp(([127, 0, 0, 1], 0).into()).unwrap();
    let strangers =
        [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 9000], b"\x09\0\0\0half", b"\x02\0\0\0hi"].map(|bytes| {
            let mut stream = TcpStream::connect(address).unwrap();
            stream.write_all(bytes).map(|()| stream)
        });
    let events: Vec<_> = (0..20).flat_map(|_| hub.poll(Duration::from_millis(10))).collect();
    assert!(
        matches!(&events[..], [HubEvent::Closed(_), HubEvent::Closed(_), HubEvent::Frame(_, frame)] if frame == b"hi"),
        "{events:?} {strangers:?}"
    );
}

#[test]
fn damaged_hellos_let_no_outsider_in() {
    let hello = |rank: usize| wire::encode(&(*b"rankwise", 1u8, "", rank, 4usize, "", "", Duration::ZERO));
    let sound: Vec<u8> = (1..4)
        .map(hello)
        .flat_map(|frame| [(frame.len() as u32).to_le_bytes().to_vec(), frame].concat())
        .collect();
    assert_eq!(Lobby::fuzz(&sound), 4);
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..50_000 {
        let mut bytes = sound.clone();
        (0..3).for_each(|_| bytes[random.usize(..sound.len())] = random.u8(..) >> random.u8(..8));
        assert!((1..=4).contains(&Lobby::fuzz(&bytes)));
    }
}
