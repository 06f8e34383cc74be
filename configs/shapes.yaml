# The sizes of the large presets' sources, for dry runs and benchmarks where no hub is in reach.
# Models are always loaded by their own configs, never by these.
OpenGVLab/InternVL2_5-8B-MPO-hf:
  model_type: internvl
  tie_word_embeddings: false
  vision_config: &internvit
    {hidden_size: 1024, intermediate_size: 4096, num_hidden_layers: 24, num_attention_heads: 16,
     image_size: 448, patch_size: 14, attention_bias: true}
  text_config:
    {model_type: llama, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32,
     num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 92553, max_position_embeddings: 32768}
OpenGVLab/InternVL3_5-8B-HF:
  model_type: internvl
  tie_word_embeddings: false
  vision_config: *internvit
  text_config:
    {model_type: qwen3, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 36, head_dim: 128,
     num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 151936, max_position_embeddings: 40960}
Qwen/Qwen2.5-VL-7B-Instruct:
  model_type: qwen2_5_vl
  tie_word_embeddings: false
  vision_config:
    {depth: 32, hidden_size: 1280, intermediate_size: 3420, num_heads: 16, out_hidden_size: 3584,
     tokens_per_second: 2}
  text_config:
    {hidden_size: 3584, intermediate_size: 18944, num_hidden_layers: 28, num_attention_heads: 28,
     num_key_value_heads: 4, vocab_size: 152064, max_position_embeddings: 128000,
     rope_parameters: {rope_type: default, rope_theta: 1000000, mrope_section: [16, 24, 24]}}
Qwen/Qwen3-VL-4B-Instruct:
  model_type: qwen3_vl
  tie_word_embeddings: true
  vision_config:
    {depth: 24, hidden_size: 1024, intermediate_size: 4096, num_heads: 16, out_hidden_size: 2560,
     deepstack_visual_indexes: [5, 11, 17]}
  text_config:
    {hidden_size: 2560, intermediate_size: 9728, num_hidden_layers: 36, head_dim: 128, num_attention_heads: 32,
     num_key_value_heads: 8, vocab_size: 151936, max_position_embeddings: 262144}
Qwen/Qwen3.5-0.8B:
  model_type: qwen3_5
  tie_word_embeddings: true
  vision_config: {depth: 12, hidden_size: 768, intermediate_size: 3072, num_heads: 12, out_hidden_size: 1024}
  text_config:
    {hidden_size: 1024, intermediate_size: 3584, num_hidden_layers: 24, head_dim: 256, num_attention_heads: 8,
     num_key_value_heads: 2, linear_num_key_heads: 16, linear_num_value_heads: 16, vocab_size: 248320,
     max_position_embeddings: 262144}
Qwen/Qwen-Drive-1.0-4B:
  model_type: qwen3_5
  tie_word_embeddings: true
  preprocessor: {min_pixels: 4096, max_pixels: 921600}
  vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096, num_heads: 16, out_hidden_size: 2560}
  text_config:
    {hidden_size: 2560, intermediate_size: 9216, num_hidden_layers: 32, head_dim: 256, num_attention_heads: 16,
     num_key_value_heads: 4, linear_num_key_heads: 16, linear_num_value_heads: 32, vocab_size: 248320,
     max_position_embeddings: 32768}
facebook/sam-vit-large:
  {model_type: sam_vision_model, hidden_size: 1024, mlp_dim: 4096, num_hidden_layers: 24,
   num_attention_heads: 16, global_attn_indexes: [5, 11, 17, 23]}
Qwen/Qwen2.5-7B-Instruct:
  {model_type: qwen2, hidden_size: 3584, intermediate_size: 18944, num_hidden_layers: 28,
   num_attention_heads: 28, num_key_value_heads: 4, vocab_size: 152064, max_position_embeddings: 32768}
google/siglip2-so400m-patch14-384:
  {model_type: siglip_vision_model, hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27,
   num_attention_heads: 16, image_size: 384, patch_size: 14}
