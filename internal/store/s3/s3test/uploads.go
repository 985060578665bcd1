package s3test

import (
	"crypto/md5"
	"encoding/hex"
	"encoding/xml"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

type upload struct {
	key      string
	metadata http.Header
	parts    map[int]*object
}

// pieces are the bytes of an object, as the parts in which it came.
type pieces [][]byte

func (p pieces) size() (size int64) {
	for _, piece := range p {
		size += int64(len(piece))
	}
	return size
}

// ReadAt expects a range that lies inside.
func (p pieces) ReadAt(data []byte, offset int64) (n int, _ error) {
	for i := 0; n < len(data) && i < len(p); i++ {
		if size := int64(len(p[i])); offset >= size {
			offset -= size
		} else {
			n, offset = n+copy(data[n:], p[i][offset:]), 0
		}
	}
	return n, nil
}

// A result is the answer to any request about an upload.
type result struct {
	UploadID             string `xml:"UploadId,omitempty"`
	ETag                 string `xml:",omitempty"`
	IsTruncated          bool
	NextPartNumberMarker int
	Part                 []listed
}

func (s *Server) serveUpload(header http.Header, r *http.Request, key string, sent *object) any {
	query := r.URL.Query()
	id := query.Get("uploadId")
	switch u := s.uploads[id]; {
	case query.Has("uploads"):
		s.serial++
		s.uploads[strconv.Itoa(s.serial)] = &upload{key, sent.metadata, map[int]*object{}}
		return result{UploadID: strconv.Itoa(s.serial)}
	case u == nil || u.key != key:
		return refuse(http.StatusNotFound, "NoSuchUpload")
	case r.Method == http.MethodPut:
		number, _ := strconv.Atoi(query.Get("partNumber"))
		header.Set("ETag", sent.etag)
		if u.parts[number] = sent; r.Header.Get("X-Amz-Copy-Source") != "" {
			return s.copyPart(r, sent)
		}
		return nil
	case r.Method == http.MethodGet:
		after, _ := strconv.Atoi(query.Get("part-number-marker"))
		return u.list(after, s.Page)
	case r.Method == http.MethodPost:
		return s.complete(r, id, sent)
	}
	delete(s.uploads, id)
	return nil
}

func (s *Server) copyPart(r *http.Request, into *object) any {
	source, _ := url.PathUnescape(r.Header.Get("X-Amz-Copy-Source"))
	_, key, _ := strings.Cut(source, "/")
	var first, last int64
	if _, err := fmt.Sscanf(r.Header.Get("X-Amz-Copy-Source-Range"), "bytes=%d-%d", &first, &last); err != nil || s.objects[key] == nil || last >= s.objects[key].pieces.size() {
		return refuse(http.StatusBadRequest, "InvalidRequest")
	}
	into.pieces = pieces{make([]byte, last+1-first)}
	_, _ = s.objects[key].pieces.ReadAt(into.pieces[0], first) // It lies inside.
	return result{ETag: into.etag}
}

func (u *upload) list(after, room int) (page result) {
	for _, number := range slices.Sorted(maps.Keys(u.parts)) {
		if page.IsTruncated = len(page.Part) == room; page.IsTruncated {
			break
		} else if part := u.parts[number]; number > after {
			page.Part, page.NextPartNumberMarker = append(page.Part, listed{"", number, part.pieces.size(), part.etag, part.modified}), number
		}
	}
	return page
}

func (s *Server) complete(r *http.Request, id string, sent *object) any {
	var asked result
	if err := xml.Unmarshal(sent.pieces[0], &asked); err != nil || len(asked.Part) == 0 {
		return refuse(http.StatusBadRequest, "MalformedXML")
	}
	u := s.uploads[id]
	whole, sums := &object{metadata: u.metadata, modified: sent.modified}, md5.New()
	for i, want := range asked.Part {
		part := u.parts[want.PartNumber]
		if part == nil || part.etag != want.ETag {
			return refuse(http.StatusBadRequest, "InvalidPart")
		} else if i < len(asked.Part)-1 && part.pieces.size() < int64(s.LeastPart) {
			return refuse(http.StatusBadRequest, "EntityTooSmall")
		}
		sum, _ := hex.DecodeString(strings.Trim(part.etag, `"`))
		sums.Write(sum)
		whole.pieces = append(whole.pieces, part.pieces...)
	}
	whole.etag = fmt.Sprintf(`"%x-%d"`, sums.Sum(nil), len(asked.Part))
	if refused := s.put(r, u.key, whole); refused != nil {
		return refused
	}
	delete(s.uploads, id)
	return result{ETag: whole.etag}
}
