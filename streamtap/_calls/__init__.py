"""From records to calls: each call once, as its client saw it, with the engine's own tokens.

One call can leave several records, and the one that the client's episode knows may have no ids:

    agent --1--> proxy --2--> engine        1: the agent's record, and the proxy's `served` one
                   `---3--> guard           2, 3: its `upstream` ones. Only 2 has the tokens.

The order of records and the hosts' clocks prove nothing, so no decision here rests on them.

    call        A call, and the engine's own record of each of its choices.
    recordings  Which records are of one and the same call.
    copies      Makes one call of those.
    unreceived  Replies that a server sent, and its client never got.
    exchanges   Puts a proxy's served and upstream sides together, through any number of tiers.
    chains      Upstream calls that continue each other.
    origins     Which upstream reply a served reply came from.
    joining     Gives the one the tokens of the other.
    wording     Whether two replies say the same.
"""
