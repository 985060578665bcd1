package model

import (
	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/tensor"
)

// Family declares one kind of Hugging Face model. The declaration serves both directions: from a
// config and its tensors to a Spec, and back.
type Family struct {
	Name string
	// ModelTypes lists the values of model_type that mean this family; the default is Name alone.
	// New configs get the first, and Architecture as their class.
	ModelTypes   []string
	Architecture string
	// TextType marks a multimodal family. It is the model_type of the text_config in which the language
	// model's keys are nested. The towers are carried, and only a config makes a model one of such a family.
	TextType string
	// Defaults is a JSON object of the values that transformers gives to absent keys.
	Defaults string
	// Describe ties config keys to fields of the Blueprint, and sets the fields that no key changes.
	Describe func(k *Keys, b *Blueprint)
	// Names says where the tensors differ from the usual ones.
	Names Names
	// Lenient reads a checkpoint that the family cannot explain, such as a classifier with its model_type,
	// as a plain state dict, with a warning. Otherwise that is refused.
	Lenient bool

	// outranks names an earlier family that fits the same models. This one is chosen for those with its vocabulary.
	outranks string
	defaults *pyjson.Object
}

func (f *Family) read(config *Config) (*Blueprint, error) {
	keys, blueprint := f.keys(config, reading), &Blueprint{}
	f.Describe(keys, blueprint)
	return blueprint, *keys.err
}

// write states spec in a copy of base, or in a new config. What the family has no key for is lost,
// so callers read the result back.
func (f *Family) write(spec *Spec, base *Config) *Config {
	config, mode := f.blank(), creating
	if base != nil {
		config, mode = base.edit(), updating
	}
	// Keys that spec has no use for, such as the dense width of a model without dense layers, keep
	// their values. A blank config may lack some; reading it back fails if they matter.
	blueprint, _ := f.read(config)
	blueprint.absorb(spec)
	f.Describe(f.keys(config, mode), blueprint)
	return config
}

func (f *Family) blank() *Config {
	root := pyjson.New()
	if f.Architecture != "" {
		root.Set("architectures", []string{f.Architecture})
	}
	root.Set("model_type", f.ModelTypes[0])
	for _, key := range dtypeKeys {
		root.Set(key, torchtype.Name(tensor.BF16))
	}
	if f.TextType != "" {
		text := pyjson.New()
		text.Set("model_type", f.TextType)
		root.Set("text_config", text)
	}
	return &Config{root: root}
}

// multimodal returns the family of the models that put towers around one of f. body is their Names.Body.
func (f Family) multimodal(name, architecture, textType, body string) Family {
	text := f.Describe
	f.Name, f.ModelTypes, f.Architecture, f.TextType, f.Names.Body, f.Lenient = name, nil, architecture, textType, body, true
	f.Describe = func(k *Keys, b *Blueprint) {
		text(k, b)
		k.multimodalRope()
	}
	return f
}

// multimodalRope passes over the keys that share RoPE's channels among time, height and width. In text the three are equal.
func (k *Keys) multimodalRope() {
	_, settings := k.ropeObject()
	k.within(settings).Harmless("mrope_section", "mrope_interleaved")
}

func (f *Family) keys(config *Config, mode direction) *Keys {
	return &Keys{root: config.root, object: config.text(), defaults: f.defaults, mode: mode, err: new(error)}
}
