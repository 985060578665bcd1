package nanotron

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf16"

	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt/layouts"
)

// Limits on a config file. nanotron's are a few kilobytes, more with long lists of data sets.
const (
	maxDocument = 1 << 20
	maxNesting  = 32
	maxKeys     = 1000 // of one mapping: the YAML library compares each with every other
)

// document is a YAML or JSON mapping, read and written as PyYAML would.
type document = map[string]any

// readDocument returns nil if there is no such file.
func readDocument(dir layouts.Dir, name string) (document, error) {
	if !dir.Has(name) {
		return nil, nil
	}
	data, err := dir.ReadFile(name)
	if err != nil {
		return nil, err
	}
	doc, err := parseDocument(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir.Path(name), err)
	}
	return doc, nil
}

func parseDocument(data []byte) (document, error) {
	if len(data) > maxDocument {
		return nil, fmt.Errorf("%d bytes; the limit is %d", len(data), maxDocument)
	}
	var root yaml.Node
	if err := yaml.Unmarshal(withoutSurrogates(data), &root); err != nil {
		return nil, err
	}
	if len(root.Content) == 0 || root.Content[0].Kind != yaml.MappingNode {
		return nil, fmt.Errorf("it begins %q; want a mapping of settings", data[:min(len(data), 40)])
	}
	if _, err := prepare(&root, map[*yaml.Node]extent{}); err != nil {
		return nil, err
	}
	var doc document
	err := root.Decode(&doc)
	return doc, err
}

var surrogatePair = regexp.MustCompile(`\\\\|(?i:\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})`)

// withoutSurrogates respells the one escape of JSON that YAML lacks, which Python writes for an emoji.
func withoutSurrogates(data []byte) []byte {
	if !json.Valid(data) {
		return data
	}
	return surrogatePair.ReplaceAllFunc(data, func(escape []byte) []byte {
		var high, low rune
		if _, err := fmt.Sscanf(string(escape), `\u%4x\u%4x`, &high, &low); err != nil {
			return escape // an escaped backslash
		}
		return fmt.Appendf(nil, `\U%08x`, utf16.DecodeRune(high, low))
	})
}

// extent measures a node with its aliases unfolded.
type extent struct{ size, depth int }

var oldBooleans = map[string]string{"yes": "true", "on": "true", "no": "false", "off": "false"}

// prepare enforces the limits under node, and resolves the booleans of YAML 1.1, which PyYAML follows.
func prepare(node *yaml.Node, anchors map[*yaml.Node]extent) (extent, error) {
	if node.Kind == yaml.AliasNode {
		return anchors[node.Alias], nil
	}
	if node.Kind == yaml.MappingNode && len(node.Content) > 2*maxKeys {
		return extent{}, fmt.Errorf("line %d: a mapping of %d keys; the limit is %d", node.Line, len(node.Content)/2, maxKeys)
	}
	total := extent{size: 1 + len(node.Value)}
	for i, child := range node.Content {
		isKey := node.Kind == yaml.MappingNode && i%2 == 0
		if value, ok := oldBooleans[strings.ToLower(child.Value)]; ok && !isKey && child.Kind == yaml.ScalarNode && child.Style == 0 {
			child.Tag, child.Value = "!!bool", value
		}
		inner, err := prepare(child, anchors)
		if err != nil {
			return total, err
		}
		total = extent{total.size + inner.size, max(total.depth, inner.depth+1)}
	}
	if total.size > maxDocument || total.depth > maxNesting {
		return total, fmt.Errorf("line %d: with aliases unfolded, the limits are %d bytes and %d levels", node.Line, maxDocument, maxNesting)
	}
	if node.Anchor != "" {
		anchors[node] = total
	}
	return total, nil
}

// recode fills to, a struct or a document, from the other kind.
func recode(from, to any) error {
	text, err := formatYAML(from)
	if err != nil {
		return err
	}
	err = yaml.Unmarshal(text, to)
	var mismatch *yaml.TypeError
	if errors.As(err, &mismatch) {
		// The error counts lines of a text that the user never sees, so quote the line instead.
		var number int
		lines := strings.Split(string(text), "\n")
		if _, scanErr := fmt.Sscanf(mismatch.Errors[0], "line %d:", &number); scanErr == nil && number >= 1 && number <= len(lines) {
			return fmt.Errorf("%q has the wrong type of value", strings.TrimSpace(lines[number-1]))
		}
	}
	return err
}

// section returns the mapping under a key, or nil.
func section(doc document, key string) document {
	inner, _ := doc[key].(document)
	return inner
}

// merged returns a copy of base with the keys of changes replaced.
func merged(base, changes document) document {
	doc := document{}
	maps.Copy(doc, base)
	maps.Copy(doc, changes)
	return doc
}

func formatJSON(doc document) ([]byte, error) {
	text, err := json.MarshalIndent(withFloats(doc), "", "  ")
	return append(text, '\n'), err
}

func formatYAML(value any) ([]byte, error) {
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := encoder.Encode(withFloats(value)); err != nil {
		return nil, err
	}
	err := encoder.Close()
	return text.Bytes(), err
}

// float is a number that Python reads back as a float. To PyYAML, Go's 1e-06 is a string.
type float float64

func (f float) MarshalJSON() ([]byte, error) {
	text := strconv.FormatFloat(float64(f), 'g', -1, 64)
	if digits, _, _ := strings.Cut(text, "e"); !strings.Contains(digits, ".") {
		text = digits + ".0" + text[len(digits):]
	}
	return []byte(text), nil
}

func (f float) MarshalYAML() (any, error) {
	if math.IsInf(float64(f), 0) || math.IsNaN(float64(f)) {
		return float64(f), nil
	}
	text, err := f.MarshalJSON()
	return &yaml.Node{Kind: yaml.ScalarNode, Value: string(text)}, err
}

// withFloats returns a copy of a decoded value in which each float64 is a float.
func withFloats(value any) any {
	switch v := value.(type) {
	case float64:
		return float(v)
	case document:
		doc := make(document, len(v))
		for key, item := range v {
			doc[key] = withFloats(item)
		}
		return doc
	case []any:
		list := make([]any, len(v))
		for i, item := range v {
			list[i] = withFloats(item)
		}
		return list
	}
	return value
}
