package megatron

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
)

const (
	bridgeFile = "run_config.yaml"
	// maxBridgeFile is twenty times the size of a real one.
	maxBridgeFile = 1 << 20
)

// A runConfig is Megatron-Bridge's run_config.yaml.
type runConfig struct {
	file string
	text []byte
	// provider is the model section, with the transformer's settings if it keeps those in one of their own.
	provider settings
}

// readRunConfig returns nil if an iteration has none.
func readRunConfig(dir layouts.Dir) (*runConfig, error) {
	if !dir.Has(bridgeFile) {
		return nil, nil
	}
	text, err := dir.ReadFile(bridgeFile)
	if err != nil {
		return nil, err
	}
	return parseRunConfig(dir.Path(bridgeFile), text)
}

func parseRunConfig(file string, text []byte) (*runConfig, error) {
	if len(text) > maxBridgeFile {
		return nil, fmt.Errorf("%s: %d bytes; the limit is %d", file, len(text), maxBridgeFile)
	}
	var config struct{ Model settings }
	if err := yaml.Unmarshal(text, &config); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	nested, _ := config.Model["transformer"].(settings)
	return &runConfig{file, text, args.Merged(nested, config.Model)}, nil
}

// with returns the file with some keys of its sections set, and all else as it was.
func (r *runConfig) with(sections map[string]settings) (*runConfig, error) {
	var document yaml.Node
	if err := yaml.Unmarshal(r.text, &document); err != nil {
		return nil, fmt.Errorf("%s: %w", r.file, err)
	}
	for _, name := range slices.Sorted(maps.Keys(sections)) {
		section := entry(document.Content[0], name)
		if section.Kind != yaml.MappingNode {
			*section = yaml.Node{Kind: yaml.MappingNode}
		}
		for _, key := range slices.Sorted(maps.Keys(sections[name])) {
			home := section
			if nested := lookup(section, "transformer"); nested != nil && nested.Kind == yaml.MappingNode && lookup(section, key) == nil {
				home = nested
			}
			*entry(home, key) = *yamlNode(sections[name][key])
		}
	}
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	if err := encoder.Encode(&document); err != nil {
		return nil, fmt.Errorf("%s: %w", r.file, err)
	}
	return parseRunConfig(r.file, text.Bytes())
}

// lookup returns the value of a mapping's key, or nil.
func lookup(mapping *yaml.Node, key string) *yaml.Node {
	for i := 0; i+1 < len(mapping.Content); i += 2 {
		if mapping.Content[i].Value == key {
			return mapping.Content[i+1]
		}
	}
	return nil
}

// entry is lookup, but adds a key that is absent.
func entry(mapping *yaml.Node, key string) *yaml.Node {
	if lookup(mapping, key) == nil {
		mapping.Content = append(mapping.Content, yamlNode(key), yamlNode(nil))
	}
	return lookup(mapping, key)
}

// snakeCase matches strings that never need quotes. They skip Node.Encode, which writes and parses a whole document.
var snakeCase = regexp.MustCompile(`^[a-z]+_[a-z0-9_]+$`)

// yamlNode spells a value so that PyYAML reads it back. That takes 1e-06, which has no point, for a string.
func yamlNode(value any) *yaml.Node {
	if items, ok := pickle.AsSlice(value); ok {
		value = items
	}
	node := &yaml.Node{Kind: yaml.SequenceNode}
	switch v := value.(type) {
	case []any:
		for _, item := range v {
			node.Content = append(node.Content, yamlNode(item))
		}
		return node
	case settings:
		node.Kind = yaml.MappingNode
		for _, key := range slices.Sorted(maps.Keys(v)) {
			node.Content = append(node.Content, yamlNode(key), yamlNode(v[key]))
		}
		return node
	case nil:
		return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!null", Value: "null"}
	case bool:
		return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!bool", Value: strconv.FormatBool(v)}
	case int:
		return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!int", Value: strconv.Itoa(v)}
	case string:
		if snakeCase.MatchString(v) {
			return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: v}
		}
	case float64:
		if text := strconv.FormatFloat(v, 'f', -1, 64); !math.IsInf(v, 0) && !math.IsNaN(v) {
			if !strings.Contains(text, ".") {
				text += ".0"
			}
			return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!float", Value: text}
		}
	}
	_ = node.Encode(value) // Scalars and lists of numbers cannot fail.
	return node
}
