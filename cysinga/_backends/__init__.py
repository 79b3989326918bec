"""The devices. They lie above graph mode, since the GPU compiles its rows and nodes."""
