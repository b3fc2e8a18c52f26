"""Episodes, and the state that their entries add up to.

episode   The `Episode`: opens, rewards and ends one.
attempts  The same steps for a caller that has only an id, such as the gateway's routes.
checks    What a caller may say of one.
state     The entries that those steps store, and the state that they add up to.
strays    Notices calls that lost their labels on the way out of an episode's block.
"""
