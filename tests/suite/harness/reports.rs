//! Judges what the stock programs print.

use super::Output;

/// The message sizes in a perftest client's table of results.
pub fn reported_sizes(client: &Output) -> Vec<u32> {
    let rows = client.stdout.lines().skip_while(|row| !row.contains("#bytes"));
    rows.filter_map(|row| row.split_whitespace().next()?.parse().ok()).collect()
}

/// Checks that the server and the client of a pingpong or of perftest ran to the end.
#[track_caller]
pub fn check_reports((server, client): (Output, Output)) {
    if client.stdout.contains("#bytes") {
        return assert_eq!(reported_sizes(&client).len(), 1, "{client}");
    }
    for output in [server, client] {
        // -c reports damage, but does not change the exit status.
        assert!(!output.stdout.contains("invalid data"), "{output}");
        output.stdout_has(" iters in ");
    }
}
