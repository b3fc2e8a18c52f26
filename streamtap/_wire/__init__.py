"""All that is known of wire formats: events, paths, requests and content codings."""
