//! Which cores each rank of a group runs on, so that its weights lie in the memory next to them.

use std::path::Path;

/// The cores in a list such as `0-3,8`.
fn parse_cores(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// The `allowed` cores of each NUMA node in a folder of sysfs. Nodes with none are left out.
pub fn nodes(folder: &Path, allowed: &[usize]) -> Vec<Vec<usize>> {
    let cores_of = |node: std::fs::DirEntry| {
        let mut cores = parse_cores(&std::fs::read_to_string(node.path().join("cpulist")).ok()?);
        cores.retain(|core| allowed.contains(core));
        Some(cores).filter(|cores| !cores.is_empty())
    };
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut nodes = Vec::from_iter(entries.filter_map(cores_of));
    nodes.sort();
    nodes
}

/// The cores of a rank. It is not bound if there is one node, or if ranks cannot take equal parts of the nodes.
pub fn cores_of_rank(nodes: &[Vec<usize>], rank: usize, width: usize) -> Option<Vec<usize>> {
    let count = nodes.len();
    if count < 2 || !(count.is_multiple_of(width) || width.is_multiple_of(count)) {
        return None;
    }
    Some(nodes[rank * count / width..][..count.div_ceil(width)].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_equal_parts_of_the_nodes_whose_cores_are_allowed() {
        let folder = tempfile::tempdir().unwrap();
        for (node, list) in ["0-1,8\n", "2-3\n", "\n", "4-5\n", "6-7\n", "9\n"].iter().enumerate() {
            let path = folder.path().join(format!("node{node}"));
            std::fs::create_dir(&path).unwrap();
            std::fs::write(path.join("cpulist"), list).unwrap();
        }
        let nodes = nodes(folder.path(), &[0, 1, 2, 3, 4, 6, 7, 8]);
        assert_eq!(nodes, [vec![0, 1, 8], vec![2, 3], vec![4], vec![6, 7]]);
        assert_eq!(cores_of_rank(&nodes, 1, 4), Some(vec![2, 3]));
        assert_eq!(cores_of_rank(&nodes, 1, 2), Some(vec![4, 6, 7]));
        assert_eq!(cores_of_rank(&nodes, 5, 8), Some(vec![4]));
        assert_eq!(cores_of_rank(&nodes, 0, 3), None);
        assert_eq!(cores_of_rank(&nodes[..1], 0, 2), None);
    }
}
