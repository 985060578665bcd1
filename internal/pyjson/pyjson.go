// Package pyjson holds JSON as Python reads and writes it: keys keep their order, numbers their
// spelling, and Infinity and NaN are numbers. A value is nil, bool, json.Number, string, []any or *Object.
package pyjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
)

const maxJSONDepth = 64

// Object is a JSON object. The nil object is empty.
type Object struct {
	keys   []string
	values map[string]any
	// asked records the keys that Get was called with, once Watch has been.
	asked map[string]bool
}

// New returns an empty object.
func New() *Object { return &Object{values: map[string]any{}} }

// Get returns the value of a key.
func (o *Object) Get(key string) (any, bool) {
	if o == nil {
		return nil, false
	}
	if o.asked != nil {
		o.asked[key] = true
	}
	value, ok := o.values[key]
	return value, ok
}

// Watch starts recording the keys that are asked for.
func (o *Object) Watch() {
	if o != nil {
		o.asked = map[string]bool{}
	}
}

// Asked reports whether a key has been asked for since Watch.
func (o *Object) Asked(key string) bool { return o.asked[key] }

// Keys returns the keys in order.
func (o *Object) Keys() []string {
	if o == nil {
		return nil
	}
	return o.keys
}

// Value returns the value of a key, or nil.
func (o *Object) Value(key string) any {
	value, _ := o.Get(key)
	return value
}

// Has reports whether the key is there, even as null.
func (o *Object) Has(key string) bool {
	_, ok := o.Get(key)
	return ok
}

// Child returns the object under key, or nil if there is none or it is empty.
func (o *Object) Child(key string) *Object {
	value, _ := o.Get(key)
	if child, ok := value.(*Object); ok && len(child.keys) > 0 {
		return child
	}
	return nil
}

// Set adds a key or replaces its value. It also takes int, float64, []int and []string.
func (o *Object) Set(key string, value any) {
	if !o.Has(key) {
		o.keys = append(o.keys, key)
	}
	o.values[key] = From(value)
}

// Delete removes a key.
func (o *Object) Delete(key string) {
	if o.Has(key) {
		delete(o.values, key)
		o.keys = slices.DeleteFunc(o.keys, func(other string) bool { return other == key })
	}
}

// Clone copies nested objects too. Lists are never changed in place, so they are shared.
func (o *Object) Clone() *Object {
	clone := &Object{keys: slices.Clone(o.keys), values: maps.Clone(o.values)}
	for key, value := range clone.values {
		if child, ok := value.(*Object); ok {
			clone.values[key] = child.Clone()
		}
	}
	return clone
}

// From returns a Go value as one of this package's.
func From(value any) any {
	switch v := value.(type) {
	case int:
		return json.Number(strconv.Itoa(v))
	case float64:
		// transformers refuses an integer where it declares a float.
		text, _ := json.Marshal(v)
		if !bytes.ContainsAny(text, ".e") {
			text = append(text, ".0"...)
		}
		return json.Number(text)
	case []int:
		return lists.Convert(v, func(n int) any { return From(n) })
	case []string:
		return lists.Convert(v, func(s string) any { return s })
	}
	return value
}

// ToGo returns a value as nil, bool, int, float64, string, []any or map[string]any.
func ToGo(value any) any {
	switch v := value.(type) {
	case json.Number:
		if n, err := strconv.Atoi(string(v)); err == nil {
			return n
		}
		f, _ := v.Float64()
		return f
	case []any:
		return lists.Convert(v, ToGo)
	case *Object:
		members := make(map[string]any, len(v.keys))
		for key, member := range v.values {
			members[key] = ToGo(member)
		}
		return members
	}
	return value
}

// encoding/json knows no Infinity or NaN, so numbers with this exponent stand in while it parses.
const standInExponent = "e+99991"

var (
	stringOrNonFinite = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?Infinity|NaN`)
	standIns          = map[string]string{"Infinity": "1" + standInExponent, "-Infinity": "-1" + standInExponent, "NaN": "0" + standInExponent}
)

// Parse reads one JSON object.
func Parse(data []byte) (*Object, error) {
	data = bytes.TrimPrefix(data, []byte("\uFEFF"))
	if !json.Valid(data) {
		data = stringOrNonFinite.ReplaceAllFunc(data, func(word []byte) []byte {
			if standIn, ok := standIns[string(word)]; ok {
				return []byte(standIn)
			}
			return word
		})
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	value, err := parseValue(decoder, 0)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, errors.New("the JSON is cut short")
	} else if err != nil {
		return nil, fmt.Errorf("not valid JSON at line %d: %w", 1+bytes.Count(data[:decoder.InputOffset()], []byte("\n")), err)
	}
	root, ok := value.(*Object)
	if _, err := decoder.Token(); !ok || !errors.Is(err, io.EOF) {
		return nil, errors.New("want one JSON object")
	}
	return root, nil
}

func parseValue(decoder *json.Decoder, depth int) (any, error) {
	if depth > maxJSONDepth {
		return nil, fmt.Errorf("nested more than %d deep", maxJSONDepth)
	}
	token, err := decoder.Token()
	delim, opens := token.(json.Delim)
	if number, ok := token.(json.Number); ok && strings.HasSuffix(string(number), standInExponent) {
		for word, standIn := range standIns {
			if string(number) == standIn {
				return json.Number(word), nil
			}
		}
	}
	if err != nil || !opens {
		return token, err
	}
	items := []any{}
	for decoder.More() {
		item, err := parseValue(decoder, depth+1)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	if _, err := decoder.Token(); err != nil || delim == '[' {
		return items, err
	}
	members := New()
	for pair := range slices.Chunk(items, 2) { // the decoder has checked that these are strings and values
		members.Set(pair[0].(string), pair[1])
	}
	return members, nil
}

// Bytes returns the object as a file, indented as transformers does.
func (o *Object) Bytes() []byte {
	var out bytes.Buffer
	writeJSON(&out, o, 0)
	return append(out.Bytes(), '\n')
}

func writeJSON(out *bytes.Buffer, value any, depth int) {
	each := func(brackets string, count int, write func(i int)) {
		out.WriteByte(brackets[0])
		for i := range count {
			if i > 0 {
				out.WriteByte(',')
			}
			out.WriteString("\n" + strings.Repeat("  ", depth+1))
			write(i)
		}
		if count > 0 {
			out.WriteString("\n" + strings.Repeat("  ", depth))
		}
		out.WriteByte(brackets[1])
	}
	switch v := value.(type) {
	case *Object:
		each("{}", len(v.keys), func(i int) {
			writeJSON(out, v.keys[i], 0)
			out.WriteString(": ")
			writeJSON(out, v.values[v.keys[i]], depth+1)
		})
	case []any:
		each("[]", len(v), func(i int) { writeJSON(out, v[i], depth+1) })
	case json.Number:
		out.WriteString(string(v))
	default:
		encoder := json.NewEncoder(out)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(v) // nil, a bool or a string cannot fail
		out.Truncate(out.Len() - len("\n"))
	}
}

// Show returns the start of a value on one line, for messages.
func Show(value any) string {
	var out bytes.Buffer
	writeJSON(&out, From(value), 0)
	return fmt.Sprintf("%.60s", strings.Join(strings.Fields(out.String()), " "))
}
