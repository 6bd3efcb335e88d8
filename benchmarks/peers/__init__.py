"""splitserve against vLLM, OpenVINO GenAI and llama.cpp. docs/peers.md gives the method."""
