package s3

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"slices"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
)

const (
	// S3's limits.
	leastPartBytes = 5 << 20
	maxParts       = 10_000

	uploadsDir = "uploads/"
	// tokenKey names the metadata by which a run knows the objects that it has made.
	tokenKey = "moeckpt-run"
)

// An upload is the record of a multipart upload. A small file has an empty one, which is not saved.
type upload struct {
	header
	ID        string `json:"id"`
	Name      string `json:"name"`
	Size      int64  `json:"size"`
	PartBytes int64  `json:"part_bytes"`
	// Held says that it goes to the staging, and not to its final key.
	Held  bool   `json:"held,omitempty"`
	Token string `json:"token"`
}

// partCount is 0 for a record that makes no sense.
func (u *upload) partCount() int {
	if u.PartBytes <= 0 || u.Size <= 0 || (u.Size-1)/u.PartBytes >= maxParts {
		return 0
	}
	return int((u.Size-1)/u.PartBytes) + 1
}

func (s *sink) target(u *upload) string {
	if u.Held {
		return s.staged(u.Name)
	}
	return s.final(u.Name)
}

// PartSize gives all parts but the last one size, as some services demand.
func (s *sink) PartSize(size int64) int64 {
	return max(cmp.Or(s.PartBytes, leastPartBytes), arith.CeilDiv(size, maxParts))
}

// isSmall reports whether a file is worth sending twice, so that it stays out of sight until the output is verified.
func (s *sink) isSmall(size int64) bool { return size <= s.PartSize(0)/5 }

func (s *sink) Begin(name string, size int64, held bool) error {
	u := &upload{Name: name, Size: size, Held: true}
	if !s.isSmall(size) {
		u = &upload{header: currentHeader, Name: name, Size: size, PartBytes: s.PartSize(size), Held: held, Token: rand.Text()}
		if err := s.begin(uploadsDir+name, u); err != nil {
			return err
		}
	}
	defer s.locked()()
	s.uploads[name] = u
	return nil
}

// begin starts an upload, in place of the one that a record names.
func (s *sink) begin(record string, u *upload) error {
	old, err := load[upload](s, record)
	if old != nil {
		err = s.abort(old)
	}
	if unlessDamaged(err) != nil {
		return err
	}
	err = s.do(s.target(u), func(r request) error {
		out, err := r.CreateMultipartUpload(r.ctx, &sdk.CreateMultipartUploadInput{Bucket: r.bucket, Key: r.key, Metadata: map[string]string{tokenKey: u.Token}})
		if err != nil {
			return err
		} else if u.ID = aws.ToString(out.UploadId); u.ID == "" {
			return web.Again(errors.New("the server's answer names no upload"))
		}
		return nil
	})
	if err != nil {
		return err
	}
	return s.saveJSON(record, u)
}

func (s *sink) abort(u *upload) error {
	return unlessMissing(s.do(s.target(u), func(r request) error {
		_, err := r.AbortMultipartUpload(r.ctx, &sdk.AbortMultipartUploadInput{Bucket: r.bucket, Key: r.key, UploadId: &u.ID})
		return err
	}))
}

func (s *sink) PutPart(name string, index int, data []byte) error {
	s.mu.Lock()
	u, err := s.uploads[name], s.failure
	s.mu.Unlock()
	if err != nil {
		return err
	} else if u.ID == "" {
		_, err := s.put(s.staged(name), bytes.Clone(data), sdk.PutObjectInput{})
		return err
	}
	sum := contentMD5(data)
	return s.do(s.target(u), func(r request) error {
		body := &revocableBody{data: bytes.NewReader(data)}
		defer body.revoke()
		_, err := r.UploadPart(r.ctx, &sdk.UploadPartInput{
			Bucket: r.bucket, Key: r.key, UploadId: &u.ID, PartNumber: new(int32(index + 1)), Body: body, ContentMD5: sum,
		}, unsignedPayload)
		return err
	})
}

// A revocableBody can be cut off from its bytes, since net/http may read a body after the request has returned.
type revocableBody struct {
	mu   sync.Mutex
	data *bytes.Reader
}

func (b *revocableBody) Read(into []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Read(into)
}

func (b *revocableBody) Seek(offset int64, whence int) (int64, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Seek(offset, whence)
}

func (b *revocableBody) revoke() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.data.Reset(nil)
}

func (s *sink) Parts(name string, size int64) (stored []bool, err error) {
	u := &upload{Name: name, Size: size, Held: true}
	if s.isSmall(size) {
		found, _, err := s.head(s.staged(name))
		if stored = []bool{err == nil && found.Bytes == size}; unlessMissing(err) != nil {
			return nil, err
		}
	} else {
		if u, err = load[upload](s, uploadsDir+name); errors.Is(err, errDamaged) {
			return nil, nil
		} else if u == nil || u.Size != size || u.PartBytes != s.PartSize(size) {
			return nil, err
		}
		parts, err := s.listParts(u)
		if err != nil {
			return nil, unlessMissing(err)
		}
		for _, part := range parts {
			stored = append(stored, part.ETag != nil)
		}
	}
	defer s.locked()()
	s.uploads[name] = u
	return stored, nil
}

// listParts returns an entry for each part of an upload, with an ETag if the server has it at its full size.
func (s *sink) listParts(u *upload) ([]types.CompletedPart, error) {
	parts := make([]types.CompletedPart, u.partCount())
	if len(parts) == 0 {
		return nil, store.Missing(s.target(u))
	}
	for after := (*string)(nil); ; {
		var page *sdk.ListPartsOutput
		err := s.do(s.target(u), func(r request) (err error) {
			page, err = r.ListParts(r.ctx, &sdk.ListPartsInput{Bucket: r.bucket, Key: r.key, UploadId: &u.ID, PartNumberMarker: after})
			if err == nil && page.IsTruncated == nil {
				return web.Again(errors.New("the server's answer is no listing"))
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		for _, part := range page.Parts {
			if i := int64(aws.ToInt32(part.PartNumber)) - 1; i >= 0 && i < int64(len(parts)) && aws.ToInt64(part.Size) == min(u.PartBytes, u.Size-i*u.PartBytes) {
				parts[i] = types.CompletedPart{PartNumber: part.PartNumber, ETag: part.ETag}
			}
		}
		if !*page.IsTruncated || aws.ToString(page.NextPartNumberMarker) == aws.ToString(after) {
			return parts, nil
		}
		after = page.NextPartNumberMarker
	}
}

// complete makes an upload appear, unless it has already. It replaces nothing at a final key.
func (s *sink) complete(u *upload) error {
	defer s.cache.forget()
	path := s.target(u)
	parts, err := s.listParts(u)
	if err == nil && slices.ContainsFunc(parts, func(p types.CompletedPart) bool { return p.ETag == nil }) {
		err = store.Missing(path)
	}
	in := sdk.CompleteMultipartUploadInput{UploadId: &u.ID, MultipartUpload: &types.CompletedMultipartUpload{Parts: parts}}
	if !u.Held {
		in.IfNoneMatch = new("*")
	}
	if err == nil {
		err = s.do(path, func(r request) error {
			in.Bucket, in.Key = r.bucket, r.key
			out, err := r.CompleteMultipartUpload(r.ctx, &in)
			if err == nil && out.ETag == nil {
				return web.Again(errors.New("the server did not confirm the upload"))
			}
			return err
		})
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errCondition) {
		return s.confirm(path, u.Token)
	}
	return err
}

func (s *sink) Has(name string, size int64) bool {
	stored, err := s.Parts(name, size)
	s.fail(err)
	return stored != nil && !slices.Contains(stored, false)
}
