//! The other ranks' side of the meeting.

use std::io::ErrorKind;
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use rankwise_core::{Error, Result, printable};

use super::lobby::greeting;
use super::{Hello, Invitation, Reply, Roster, local_name, store_key, system};
use crate::wire::{decode, encode};
use crate::{Address, Hub, HubEvent, LinkId, Place};

/// Rank 0 ends the meeting at the first deadline of any rank, and says who is missing. This is how much
/// longer a rank waits to hear that.
const OVERTIME: Duration = Duration::from_secs(3);
/// How long one address of several may take to connect.
const DIAL_PATIENCE: Duration = Duration::from_secs(5);

/// Where rank 0 may be now, with the job's name there.
fn addresses(place: &Place, hello: &Hello, obstacle: &mut String) -> Result<(String, Vec<Address>)> {
    let mut resolve = |host: &str, port: u16| match (host, port).to_socket_addrs() {
        Ok(found) => found.map(Address::Tcp).collect(),
        Err(error) => {
            *obstacle = format!("cannot resolve \"{}\" (MASTER_ADDR): {error}", printable(host));
            Vec::new()
        }
    };
    let Some(store) = &place.store else {
        let tcp = place.host.as_deref().filter(|_| place.spans_hosts).map(|host| resolve(host, place.port));
        return Ok((
            place.job.clone(),
            [Address::Local(local_name(&place.job))].into_iter().chain(tcp.unwrap_or_default()).collect(),
        ));
    };
    let published = store.get(&store_key(place, "invitation")).map_err(system("read the store"))?;
    let Some(Invitation { job, host, tcp }) = published.and_then(|bytes| decode(&bytes)) else {
        return Ok((String::new(), Vec::new()));
    };
    let addresses = match tcp {
        _ if host == hello.host => vec![Address::Local(local_name(&job))],
        Some((host, port)) => resolve(&host, port),
        None => store
            .set(&store_key(place, "remote"), job.as_bytes())
            .map(|()| Vec::new())
            .map_err(system("write to the store"))?,
    };
    Ok((job, addresses))
}

/// The next reply on `link`, or `None` if it ends or stays silent.
fn hear(hub: &mut Hub, link: LinkId, deadline: Instant) -> Option<Reply> {
    let dialled = Instant::now();
    loop {
        let left = deadline.checked_duration_since(Instant::now())?;
        // Only a failure can follow a reply unasked, and then it is the failure that counts.
        match hub
            .poll(left.min(DIAL_PATIENCE))
            .into_iter()
            .max_by_key(|event| matches!(event, HubEvent::Frame(..)))
        {
            Some(HubEvent::Frame(_, frame)) => return decode(&frame),
            Some(HubEvent::Closed(_)) => return None,
            None if hub.is_sending(link) && dialled.elapsed() >= DIAL_PATIENCE => return None,
            None => {}
        }
    }
}

pub(super) fn visit(place: &Place, mut hello: Hello, deadline: Instant) -> Result<Roster> {
    let (started, mut obstacle) = (Instant::now(), String::from("nobody answers"));
    while Instant::now() < deadline {
        let (job, addresses) = addresses(place, &hello, &mut obstacle)?;
        hello.job = job;
        for address in addresses {
            let mut hub = Hub::new().map_err(system("start the rendezvous"))?;
            let link = match hub.dial(&address) {
                Ok(link) => link,
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return Err(system("reach rank 0")(error));
                }
                Err(_) => continue,
            };
            hello.patience = deadline.saturating_duration_since(Instant::now());
            hub.send(link, &greeting(&hello));
            match hear(&mut hub, link, deadline + OVERTIME) {
                Some(Reply::Stranger) => obstacle = format!("another job has port {} in use", place.port),
                None => {}
                reply => return join(place, hub, link, reply, deadline),
            }
        }
        std::thread::sleep(
            (started.elapsed() / 8).clamp(Duration::from_micros(300), Duration::from_millis(100)),
        );
    }
    let at =
        place.host.as_ref().map_or(String::new(), |host| format!(" at {}:{}", printable(host), place.port));
    Err(Error::Timeout(format!(
        "the job cannot start: rank 0 did not come{at} in {:.1?} (RANKWISE_TIMEOUT): {obstacle}",
        started.elapsed()
    )))
}

fn join(
    place: &Place,
    mut hub: Hub,
    link: LinkId,
    welcome: Option<Reply>,
    deadline: Instant,
) -> Result<Roster> {
    let fault = |reply| match reply {
        Some(Reply::Failed(error)) => error,
        _ => Error::failed(0, "died or froze while the job was starting"),
    };
    let Some(Reply::Welcome { secret, hosts, first_host }) = welcome else { return Err(fault(welcome)) };
    // The interface that reaches the first host reaches the others too.
    let on_first_host = hosts.get(place.rank) == Some(&0);
    let ip = first_host
        .map(|first| hub.local_address(link).filter(|_| !on_first_host).map_or(first, |own| own.ip()));
    let (own, contact) = Roster::listen(ip)?;
    hub.send(link, &encode(&contact));
    match hear(&mut hub, link, deadline.max(Instant::now()) + OVERTIME) {
        Some(Reply::Contacts(contacts)) if contacts.len() == place.size && hosts.len() == place.size => {
            Ok(Roster { rank: place.rank, secret, hosts, contacts, hub: own })
        }
        other => Err(fault(other)),
    }
}
