//! Slurm's compressed lists.

/// The first host of a list such as `n[01-04,07],m3`.
pub(super) fn first_host(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    while let Some(at) = rest.find(['[', ',']).filter(|&at| rest[at..].starts_with('[')) {
        let (range, after) = rest[at + 1..].split_once(']')?;
        host.extend([&rest[..at], range.split([',', '-']).next()?]);
        rest = after;
    }
    host.push_str(rest.split(',').next()?);
    Some(host).filter(|host| !host.is_empty())
}

/// The tasks on node number `node`, from a list such as `2(x3),1`.
pub(super) fn tasks_on(list: &str, mut node: usize) -> Option<usize> {
    for item in list.split(',') {
        let (tasks, nodes) =
            item.strip_suffix(')').map_or(Some((item, "1")), |item| item.split_once("(x"))?;
        match node.checked_sub(nodes.parse().ok()?) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    #[rstest]
    #[case("n[01-04,07],m3", Some("n01"))]
    #[case("a,b[1-2]", Some("a"))]
    #[case("rack[2,4]-n[10-12].lan,z", Some("rack2-n10.lan"))]
    #[case("n[01", None)]
    fn the_first_host_is_found(#[case] list: &str, #[case] host: Option<&str>) {
        assert_eq!(super::first_host(list).as_deref(), host);
    }

    #[test]
    fn repeats_are_expanded() {
        let tasks: Vec<_> = (0..5).map(|node| super::tasks_on("2(x3),1", node)).collect();
        assert_eq!(tasks, [Some(2), Some(2), Some(2), Some(1), None]);
    }
}
