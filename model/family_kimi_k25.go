package model

var kimiK25 = Family{
	Defaults: deepseekV3.Defaults,
	Describe: func(k *Keys, b *Blueprint) {
		k.refuseOthers("model_type", "kimi_k2", "deepseek_v3") // transformers would wrap any language model
		deepseekV3.Describe(k, b)
	},
	// transformers saves the layers under the name of the tower's.
	Names: Names{EmptyShared: true, Variants: []Names{{Layers: "model.blocks.", EmptyShared: true}}}.
		inMemory(func(n *Names) { n.Body = "model.language_model." }),
}.multimodal("kimi_k25", "KimiK25ForConditionalGeneration", "kimi_k2", "")
