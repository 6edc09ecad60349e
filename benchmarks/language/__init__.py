"""SmolLM2 against onnxruntime-genai and llama.cpp, and the scheduler, the cache and the compile on their own."""
