"""Messages along the edges of a graph, whose indices number the nodes of the whole batch."""

from passes.ops.registry import fixed

fixed("segment_pool send_u_recv", "_ ... -> _ ...")
fixed("send_ue_recv", "* -> *")
fixed("send_uv", "*, *, e, e -> e *")
fixed("reindex_graph graph_sample_neighbors weighted_sample_neighbors", "* -> *")
