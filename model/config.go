package model

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/internal/sniff"
)

// Limits on a config. They leave room for a quantization_config that lists every expert, which takes megabytes.
const (
	maxConfigSize    = 16 << 20
	maxConfigEntries = 1 << 20
)

// Config is a Hugging Face config.json. It keeps every key, known or not, and never changes:
// edits return another Config.
type Config struct {
	root *pyjson.Object
	// raw is the file as it was read, or nil after an edit.
	raw []byte
}

// ParseConfig reads a config.json of any family, from transformers 4 or 5.
func ParseConfig(data []byte) (*Config, error) {
	if len(data) > maxConfigSize {
		return nil, fmt.Errorf("%d bytes; the limit for a config is %d", len(data), maxConfigSize)
	}
	// Each key or value takes memory, and nearly all follow one of these marks.
	if bytes.Count(data, []byte(","))+bytes.Count(data, []byte(":"))+bytes.Count(data, []byte("[")) > maxConfigEntries {
		return nil, fmt.Errorf("has more keys and values than the limit of %d", maxConfigEntries)
	}
	if err := sniff.FailedDownload(data, "a config"); err != nil {
		return nil, err
	}
	root, err := pyjson.Parse(data)
	if err != nil {
		return nil, err
	}
	return &Config{root, bytes.Clone(data)}, nil
}

// Bytes returns the file: exactly as it was read, unless it has been edited.
func (c *Config) Bytes() []byte {
	if c.raw != nil {
		return bytes.Clone(c.raw)
	}
	return c.root.Bytes()
}

// text returns the language model's keys, which a multimodal config nests.
func (c *Config) text() *pyjson.Object {
	if nested := c.root.Child("text_config"); nested != nil {
		return nested
	}
	return c.root
}

func (c *Config) edit() *Config { return &Config{root: c.root.Clone()} }

// With returns the config with one of the language model's keys set to a number.
func (c *Config) With(key string, value float64) *Config {
	edited := c.edit()
	edited.text().Set(key, value)
	return edited
}

// Get returns the value of a key as the file spells it, looking in text_config first. A value is
// nil, bool, int, float64, string, []any or map[string]any.
func (c *Config) Get(key string) (any, bool) {
	value, ok := c.text().Get(key)
	if !ok {
		value, ok = c.root.Get(key)
	}
	return pyjson.ToGo(value), ok
}

// All yields the language model's keys in order, with values as Get returns them.
func (c *Config) All() iter.Seq2[string, any] {
	return func(yield func(string, any) bool) {
		text := c.text()
		for _, key := range text.Keys() {
			if !yield(key, pyjson.ToGo(text.Value(key))) {
				return
			}
		}
	}
}

// Family returns the name of the config's family, or its model_type if that is not known.
func (c *Config) Family() string {
	if family, err := c.family(); err == nil {
		return family.Name
	}
	modelType, _ := c.root.Value("model_type").(string)
	return modelType
}

// ErrUnknownFamily says that no registered family has a config's model_type.
var ErrUnknownFamily = errors.New("unknown model family")

// UnknownFamilyError is ErrUnknownFamily with the model_type that was found.
type UnknownFamilyError struct{ ModelType string }

func (e *UnknownFamilyError) Error() string {
	names := lists.Convert(Families(), func(f Family) string { return f.Name })
	return fmt.Sprintf("%v %q; known families: %s", ErrUnknownFamily, e.ModelType, strings.Join(names, " "))
}

// Unwrap returns ErrUnknownFamily.
func (e *UnknownFamilyError) Unwrap() error { return ErrUnknownFamily }

func (c *Config) family() (*Family, error) {
	modelType, _ := c.root.Value("model_type").(string)
	architectures, _ := c.root.Value("architectures").([]any)
	family := firstFamily(func(f *Family) bool {
		// Some configs that come with their own code name only the class.
		return slices.Contains(f.ModelTypes, modelType) || modelType == "" && slices.Contains(architectures, any(f.Architecture))
	})
	if family == nil {
		return nil, &UnknownFamilyError{modelType}
	}
	return family, nil
}

// Spec returns the architecture that the config describes.
func (c *Config) Spec() (*Spec, error) {
	family, err := c.family()
	if err != nil {
		return nil, err
	}
	blueprint, err := family.read(c)
	if err != nil {
		return nil, err
	}
	return blueprint.spec()
}

// ConfigFor returns a config that describes spec. That is base, changed only where spec differs
// from it. With a nil base it is a new config of the first family, by precedence, that can describe spec.
func ConfigFor(spec *Spec, base *Config) (*Config, error) {
	spec = spec.Clone()
	spec.VocabPadded = false // a config has no word for it
	if err := spec.Normalise(); err != nil {
		return nil, err
	}
	if base == nil {
		return newConfig(spec)
	}
	current, err := base.Spec()
	if err != nil {
		return nil, err
	}
	if current.Equal(spec) {
		return base, nil
	}
	family, _ := base.family()
	config := family.write(spec, base)
	written, err := config.Spec()
	if err != nil {
		return nil, fmt.Errorf("a %s config cannot describe this model: %s", family.Name, err.Error())
	}
	if misfits := spec.Differences(written); len(misfits) > 0 {
		return nil, fmt.Errorf("a %s config cannot describe this model: %s", family.Name, misfits[0])
	}
	return config, nil
}
