//! The read-only HTTP server of `--metrics`: Prometheus metrics, and one page.

mod metrics;

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread;

use tiny_http::{Header, Method, Request, Response, Server};

use super::mount::Daemon;
use super::{Overview, survives};

/// So that a client which stops reading does not stop a scrape.
const THREADS: usize = 4;

/// One HTML file that needs nothing else.
pub fn page(overview: &Overview) -> String {
    let data = serde_json::to_string(overview).expect("an overview has only strings for keys");
    // Inside a script element, only `<` can end the text.
    let data = data.replace('<', "\\u003c");
    let page = include_str!("page.html").replace("/*STYLE*/", include_str!("page.css"));
    page.replace("/*SCRIPT*/", include_str!("page.js")).replace("/*DATA*/", &data)
}

pub(super) fn serve(listener: TcpListener, daemon: &Arc<Daemon>) -> io::Result<()> {
    let address = listener.local_addr()?;
    let server = Arc::new(Server::from_listener(listener, None).map_err(io::Error::other)?);
    for _ in 0..THREADS {
        let (server, daemon) = (server.clone(), daemon.clone());
        thread::Builder::new().name("web".into()).spawn(move || {
            for request in server.incoming_requests() {
                survives(|| answer(request, address, &daemon));
            }
        })?;
    }
    Ok(())
}

fn answer(request: Request, address: SocketAddr, daemon: &Daemon) {
    const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
    let (code, kind, body) = match request.url().split('?').next() {
        _ if !matches!(request.method(), Method::Get | Method::Head) => {
            (405, TEXT, "read-only\n".into())
        }
        _ if address.ip().is_loopback() && !names_this_machine(&request) => {
            (403, TEXT, "ask for localhost or an IP address\n".into())
        }
        Some("/metrics") => (200, TEXT, metrics::render(&daemon.status())),
        Some("/") => (200, "text/html; charset=utf-8", page(&daemon.overview(true))),
        _ => (404, TEXT, "there are only / and /metrics\n".into()),
    };
    let headers =
        [("Content-Type", kind), ("X-Content-Type-Options", "nosniff"), ("Allow", "GET, HEAD")];
    let headers = headers.into_iter().flat_map(|(name, value)| Header::from_bytes(name, value));
    let response = headers.fold(Response::from_data(body), Response::with_header);
    let _ = request.respond(response.with_status_code(code));
}

/// A web page elsewhere can point a name of its own at loopback, and read what a browser gets.
fn names_this_machine(request: &Request) -> bool {
    request.headers().iter().filter(|header| header.field.equiv("Host")).all(|header| {
        let host = header.value.as_str();
        let name = host.strip_prefix('[').map_or(host.split(':'), |v6| v6.split(']')).next();
        name.is_some_and(|name| {
            name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
        })
    })
}
