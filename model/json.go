package model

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
)

// This file holds JSON as Python reads and writes it: keys keep their order, numbers their
// spelling, and Infinity and NaN are numbers. A value is nil, bool, json.Number, string, []any or *object.

const maxJSONDepth = 64

// object is a JSON object. The nil object is empty.
type object struct {
	keys   []string
	values map[string]any
	// asked records the keys that get was called with, once watch has been.
	asked map[string]bool
}

func newObject() *object { return &object{values: map[string]any{}} }

func (o *object) get(key string) (any, bool) {
	if o == nil {
		return nil, false
	}
	if o.asked != nil {
		o.asked[key] = true
	}
	value, ok := o.values[key]
	return value, ok
}

func (o *object) watch() {
	if o != nil {
		o.asked = map[string]bool{}
	}
}

func (o *object) has(key string) bool {
	_, ok := o.get(key)
	return ok
}

// child returns the object under key, or nil if there is none or it is empty.
func (o *object) child(key string) *object {
	value, _ := o.get(key)
	if child, ok := value.(*object); ok && len(child.keys) > 0 {
		return child
	}
	return nil
}

// set also takes int, float64, []int and []string.
func (o *object) set(key string, value any) {
	if !o.has(key) {
		o.keys = append(o.keys, key)
	}
	o.values[key] = toJSON(value)
}

func (o *object) delete(key string) {
	if o.has(key) {
		delete(o.values, key)
		o.keys = slices.DeleteFunc(o.keys, func(other string) bool { return other == key })
	}
}

// clone copies nested objects too. Lists are never changed in place, so they are shared.
func (o *object) clone() *object {
	clone := &object{keys: slices.Clone(o.keys), values: maps.Clone(o.values)}
	for key, value := range clone.values {
		if child, ok := value.(*object); ok {
			clone.values[key] = child.clone()
		}
	}
	return clone
}

func mapped[From, To any](items []From, convert func(From) To) []To {
	result := make([]To, len(items))
	for i, item := range items {
		result[i] = convert(item)
	}
	return result
}

func toJSON(value any) any {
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
		return mapped(v, func(n int) any { return toJSON(n) })
	case []string:
		return mapped(v, func(s string) any { return s })
	}
	return value
}

// toGo returns a value in the types that Config.Get promises.
func toGo(value any) any {
	switch v := value.(type) {
	case json.Number:
		if n, err := strconv.Atoi(string(v)); err == nil {
			return n
		}
		f, _ := v.Float64()
		return f
	case []any:
		return mapped(v, toGo)
	case *object:
		members := make(map[string]any, len(v.keys))
		for key, member := range v.values {
			members[key] = toGo(member)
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

func parseObject(data []byte) (*object, error) {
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
	root, ok := value.(*object)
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
	members := newObject()
	for pair := range slices.Chunk(items, 2) { // the decoder has checked that these are strings and values
		members.set(pair[0].(string), pair[1])
	}
	return members, nil
}

// writeJSON indents as transformers does.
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
	case *object:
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

// showJSON returns the start of a value on one line, for messages.
func showJSON(value any) string {
	var out bytes.Buffer
	writeJSON(&out, toJSON(value), 0)
	return fmt.Sprintf("%.60s", strings.Join(strings.Fields(out.String()), " "))
}
