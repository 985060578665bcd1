package safetensors

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"unicode/utf8"

	"github.com/moeckpt/moeckpt/tensor"
)

const (
	maxListSize = 64 // far above any valid rank, so that Shape.Check gives the message
	maxDigits   = 18 // keeps sums of offsets inside an int64
)

// parser reads the subset of JSON that a header uses. Unlike encoding/json it detects duplicate keys,
// and checks each limit before it allocates.
type parser struct {
	text []byte
	pos  int
	keys int
}

// parseHeader returns views whose offsets still count from the start of the data.
func parseHeader(text []byte) (*Header, error) {
	if !utf8.Valid(text) {
		return nil, errors.New("header is not UTF-8")
	}
	p, header, seen := &parser{text: text}, &Header{}, map[string]bool{}
	err := p.object(func(name string) (err error) {
		if err := p.admit(name, seen); err != nil {
			return err
		}
		if name == metadataKey {
			header.Metadata, err = p.metadata()
			return err
		}
		view, err := p.tensor(name)
		if err != nil {
			return fmt.Errorf("%.200q: %w", name, err)
		}
		header.Tensors = append(header.Tensors, view)
		return nil
	})
	if p.skipSpace(); err == nil && p.pos < len(text) {
		err = p.expected("the end")
	}
	return header, err
}

func (p *parser) admit(key string, seen map[string]bool) error {
	if seen[key] {
		return fmt.Errorf("header lists %.200q twice", key)
	}
	seen[key] = true
	if p.keys++; p.keys > maxKeys {
		return fmt.Errorf("header has over %d tensors and metadata keys, which is the limit", maxKeys)
	}
	return nil
}

func (p *parser) metadata() (map[string]string, error) {
	if p.accept("null") {
		return nil, nil
	}
	metadata, seen := map[string]string{}, map[string]bool{}
	return metadata, p.object(func(key string) (err error) {
		if err = p.admit(key, seen); err == nil {
			metadata[key], err = p.string()
		}
		return err
	})
}

func (p *parser) tensor(name string) (tensor.View, error) {
	info := tensor.Info{Name: name}
	var offsets []int
	err := p.object(func(field string) (err error) {
		switch {
		case field == "dtype" && info.DType == 0:
			info.DType, err = p.dtype()
		case field == "shape" && info.Shape == nil:
			info.Shape, err = p.ints()
		case field == "data_offsets" && offsets == nil:
			offsets, err = p.ints()
		default:
			err = fmt.Errorf("field %.40q is unknown or repeated", field)
		}
		return err
	})
	if err != nil {
		return tensor.View{}, err
	}
	if info.DType == 0 || info.Shape == nil || len(offsets) != 2 {
		return tensor.View{}, errors.New("needs a dtype, a shape and two data_offsets")
	}
	if err := info.Shape.Check(); err != nil {
		return tensor.View{}, err
	}
	if size := int64(offsets[1] - offsets[0]); size != info.Size() {
		return tensor.View{}, fmt.Errorf("%v %v takes %d bytes, but data_offsets %v give it %d",
			info.DType, info.Shape, info.Size(), offsets, size)
	}
	return tensor.View{Info: info, Offset: int64(offsets[0])}, nil
}

func (p *parser) dtype() (tensor.DType, error) {
	name, err := p.string()
	if err != nil {
		return 0, err
	}
	return tensor.ParseDType(name[:min(len(name), 40)])
}

// object calls member after each key, to read the value.
func (p *parser) object(member func(key string) error) error {
	return p.sequence("{", "}", func() error {
		key, err := p.string()
		if err != nil {
			return err
		}
		if !p.accept(":") {
			return p.expected(":")
		}
		return member(key)
	})
}

func (p *parser) ints() ([]int, error) {
	list := make([]int, 0, 2)
	err := p.sequence("[", "]", func() error {
		if len(list) == maxListSize {
			return p.expected("]")
		}
		p.skipSpace()
		rest, digits := p.text[p.pos:], 0
		for digits < min(len(rest), maxDigits+1) && '0' <= rest[digits] && rest[digits] <= '9' {
			digits++
		}
		n, err := strconv.Atoi(string(rest[:digits]))
		if err != nil || digits > maxDigits {
			return p.expected("a whole number from 0 to 10^18")
		}
		p.pos += digits
		list = append(list, n)
		return nil
	})
	return list, err
}

func (p *parser) sequence(opening, closing string, element func() error) error {
	if !p.accept(opening) {
		return p.expected(opening)
	}
	for first := true; !p.accept(closing); first = false {
		if !first && !p.accept(",") {
			return p.expected("a comma or " + closing)
		}
		if err := element(); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) string() (string, error) {
	if !p.accept(`"`) {
		return "", p.expected("a string")
	}
	start, plain := p.pos, true
	for end := start; end < len(p.text); end++ {
		switch c := p.text[end]; {
		case c == '\\':
			plain = false
			end++
		case c < ' ':
			plain = false
		case c == '"' && plain:
			p.pos = end + 1
			return string(p.text[start:end]), nil
		case c == '"':
			var s string
			if json.Unmarshal(p.text[start-1:end+1], &s) != nil {
				return "", p.expected("a valid string")
			}
			p.pos = end + 1
			return s, nil
		}
	}
	return "", p.expected("a string that ends")
}

func (p *parser) accept(token string) bool {
	p.skipSpace()
	found := bytes.HasPrefix(p.text[p.pos:], []byte(token))
	if found {
		p.pos += len(token)
	}
	return found
}

func (p *parser) skipSpace() {
	for ; p.pos < len(p.text); p.pos++ {
		if c := p.text[p.pos]; c != ' ' && c != '\n' && c != '\t' && c != '\r' {
			return
		}
	}
}

func (p *parser) expected(what string) error {
	rest := p.text[p.pos:]
	return fmt.Errorf("header has %q at byte %d, want %s", rest[:min(len(rest), 20)], lengthSize+p.pos, what)
}
