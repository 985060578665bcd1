package nanotron

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// maxRecoded bounds a model's config, because the YAML library compares each key with every other.
const maxRecoded = 64 << 10

// document is a YAML or JSON mapping, read and written as PyYAML would.
type document = map[string]any

// recode fills to, a struct or a document, from the other kind.
func recode(from, to any) error {
	text, err := formatYAML(from)
	if err != nil {
		return err
	}
	if len(text) > maxRecoded {
		return fmt.Errorf("the model's settings take %d bytes; the limit is %d", len(text), maxRecoded)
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

// unquoted is a scalar such as 3e-4, 12:00:00 or a date, which readers of YAML take for different
// things. It is written as it was found, so that it means to each of them what it did.
type unquoted string

func (u unquoted) MarshalYAML() (any, error) {
	return &yaml.Node{Kind: yaml.ScalarNode, Value: string(u)}, nil
}

func (u unquoted) MarshalJSON() ([]byte, error) {
	if json.Valid([]byte(u)) {
		return []byte(u), nil
	}
	return json.Marshal(string(u))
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
